"""Pairs the files of `--field` with their images by name, and notices masks that no `--field` names."""
