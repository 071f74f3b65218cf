"""The read path: plan a table of copies, prefetch what it touches, and gather it."""
