"""The index: a table keyed by id, kept in immutable Arrow files."""
