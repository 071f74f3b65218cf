"""Ids and column values as short lines of plain text."""

import numpy as np
import pyarrow as pa

from imagestore._index import arrow

_LONGEST = 300


def printable(text: str) -> str:
    """One line in which control characters, direction marks and stray surrogates are spelled out."""
    text = text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}...{text[-_LONGEST // 2 :]}"
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def texts(values: pa.Array) -> list[str]:
    """Each value as a caption. A missing one is a dash."""
    missing = arrow.numbers(values.is_null())
    zone = " UTC" if getattr(values.type, "tz", None) else ""
    pairs = zip(arrow.to_numpy(values), missing, strict=True)
    return ["-" if absent else printable(_text(value) + zone) for value, absent in pairs]


def _text(value: object) -> str:
    if isinstance(value, np.ndarray):
        return "[" + ", ".join([*map(_text, value[:8]), *["..."] * (len(value) > 8)]) + "]" if value.ndim else "-"
    if isinstance(value, np.floating):
        return f"{float(value):.{min(np.finfo(value.dtype).precision, 6)}g}"
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto")).replace("T", " ")
    return str(value[:_LONGEST] if isinstance(value, bytes) else value)


def kind_text(shape: tuple[int | None, ...] | None, dtype: str | None) -> str:
    """An image's shape and dtype as people write them, once both are known."""
    if not (shape and dtype):
        return ""
    sides = ["any size", *shape[2:]] if shape[0] is None else shape
    return " \N{MULTIPLICATION SIGN} ".join(map(str, sides)) + f" {dtype}"
