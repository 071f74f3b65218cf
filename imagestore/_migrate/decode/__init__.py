"""The second stage: turn each source into batches of images and columns.

`containers` turns bytes into values, with `pickles` for pickles. `structures` finds the images and labels in a value.
`pictures` turns an encoded image into pixels. `source` and `documents` join these for one source,
and `tasks` for many.
"""
