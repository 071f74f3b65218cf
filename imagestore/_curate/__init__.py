"""Questions about a whole selection: how to split it, what its pixels are like, and which images repeat."""
