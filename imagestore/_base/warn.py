"""Warnings that point at the user's own line, however deep in the package they arise."""

import sys
import warnings

_SKIPPED_PACKAGES = ("imagestore", "contextlib")  # Our `with` blocks end inside contextlib.


def warn(message: str) -> None:
    """Give a `UserWarning` for the line that called into imagestore."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _SKIPPED_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
