"""Checks of the kinds of option that many functions take."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from imagestore._base.errors import BadTypeError, BadValueError


def check_int(name: str, value: object, minimum: int | None = None, maximum: int | None = None) -> int:
    """An option that must be an int."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise BadTypeError(f"{name} must be an int, not {value!r:.60}.")
    if minimum is not None and value < minimum:
        raise BadValueError(f"{name} must be at least {minimum}, not {value}.")
    if maximum is not None and value > maximum:
        raise BadValueError(f"{name} must be at most {maximum}, not {value}.")
    return int(value)


def check_bool(name: str, value: object) -> bool:
    """An option that is on or off."""
    if not isinstance(value, bool | np.bool_):
        raise BadTypeError(f"{name} must be True or False, not {value!r:.60}.")
    return bool(value)


def is_permitted(value: object) -> bool:
    """An option that allows harm, such as `overwrite`. Python would count "False", from a file of settings, as true."""
    return bool(value) and str(value).strip().lower() not in ("false", "f", "no", "n", "off", "0", "none")


def check_names(option: str, value: object) -> tuple[str, ...]:
    """An option that holds one name or several."""
    given: list[Any] = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(name, str) for name in given):
        raise BadTypeError(f"{option} must be a list of names, not {value!r:.60}.")
    return tuple(dict.fromkeys(given))
