"""The training feed.

An epoch is a list of *samples*, numbered in stored order: one for each row, or several if a crop cuts patches.
`schedule` says which samples make up a rank's batches, `source` reads them, and `feed` runs the one ahead of the user.
"""
