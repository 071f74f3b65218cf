"""Loads the C kernel, unless it was not built or `IMAGESTORE_NO_NATIVE` is set."""

import contextlib
import importlib
import os
from types import ModuleType

kernel: ModuleType | None = None
if os.environ.get("IMAGESTORE_NO_NATIVE", "0") in ("", "0"):
    with contextlib.suppress(ImportError):
        kernel = importlib.import_module("imagestore._kernel")


def gather_name() -> str:
    """Which gather is in use, for people to read."""
    return "C kernel" if kernel else "NumPy"
