"""Numbers and commands as messages show them."""

import shlex
import subprocess
import sys
from collections.abc import Sequence


def format_bytes(count: float) -> str:
    """A size as people write it, such as '3.6 GB'."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def format_count(count: int, noun: str = "image") -> str:
    """A count, as in '2,000 images'."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_command(words: Sequence[str]) -> str:
    """A command that can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
