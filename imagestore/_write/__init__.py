"""The write path: check a batch, write its pixels and index, and commit them together."""
