"""The standard library's containers, bytes, numbers, dates and paths."""

import datetime
import decimal
import fractions
import functools
import pathlib
import uuid
import zoneinfo
from collections.abc import Collection
from typing import Any, SupportsIndex

from imagestore._base.errors import SourceError
from imagestore._migrate.decode.pickles import objects, trusted
from imagestore._migrate.decode.pickles.context import LoadContext, check_keys
from imagestore._migrate.decode.pickles.errors import damaged_error, expect, not_allowed_error
from imagestore._migrate.decode.pickles.limits import BYTES_PER_ITEM, MAX_INTEGER_BYTES
from imagestore._migrate.decode.pickles.standins import (
    AllowedGlobal,
    Constructor,
    Intermediate,
    Latin1Text,
    Placeholder,
)


class Slice(Intermediate):
    """A slice, which pandas uses to say which columns a block holds."""

    __slots__ = ("bounds",)

    def __init__(self, context: LoadContext, *bounds: SupportsIndex | None) -> None:
        self.bounds = slice(*(None if bound is None else int(bound.__index__()) for bound in bounds))

    def to_value(self) -> object:
        return (self.bounds.start, self.bounds.stop, self.bounds.step)


def _check_sequence(context: LoadContext, items: object) -> Collection[Any]:
    if not isinstance(items, list | tuple | set | frozenset):
        raise damaged_error(f"it has a {type(items).__name__} where a list belongs")
    context.reserve(BYTES_PER_ITEM * len(items))
    return items


def _dict(context: LoadContext, items: object = ()) -> dict[object, object]:
    pairs = _check_sequence(context, list(items.items()) if isinstance(items, dict) else items)
    check_keys(context, [key for key, _ in pairs])
    return dict(pairs)


def _set(kind: type, context: LoadContext, items: object = ()) -> object:
    check_keys(context, _check_sequence(context, items))
    return kind(items)


def _list(context: LoadContext, items: object = (), maximum_length: object = None) -> list[object]:
    return list(_check_sequence(context, items))


def _range(context: LoadContext, *bounds: object) -> list[int]:
    numbers = range(*(expect(bound, int) for bound in bounds))
    context.reserve(BYTES_PER_ITEM * len(numbers))
    return list(numbers)


def _bytes(context: LoadContext, data: object = b"", encoding: object = "latin1") -> bytes:
    if expect(encoding, str) not in ("latin1", "latin-1"):
        raise damaged_error("it encodes bytes with a codec other than latin1")
    if type(data) is Latin1Text:
        return data.take()
    if not isinstance(data, str | bytes | list):
        raise damaged_error(f"it makes bytes from a {type(data).__name__}")
    context.reserve(len(data))
    return data.encode("latin1") if isinstance(data, str) else bytes(data)


def _bytearray(context: LoadContext, *arguments: object) -> bytearray:
    data = _bytes(context, *arguments)
    context.reserve(len(data))
    return bytearray(data)


def _complex(context: LoadContext, real: object, imaginary: object) -> complex:
    return complex(expect(real, float), expect(imaginary, float))


def _decimal(context: LoadContext, text: object) -> decimal.Decimal:
    if len(expect(text, str)) > MAX_INTEGER_BYTES:
        raise damaged_error("it has an overlong decimal number")
    return decimal.Decimal(expect(text, str))


def _fraction(context: LoadContext, numerator: object, denominator: object = 1) -> fractions.Fraction:
    if type(numerator) is str:  # Python 3.9 and older pickle a fraction as text.
        numerator, _, after_slash = numerator[:MAX_INTEGER_BYTES].partition("/")
        numerator, denominator = int(numerator), int(after_slash or 1)
    context.reserve(expect(numerator, int).bit_length() * BYTES_PER_ITEM)
    return fractions.Fraction(expect(numerator, int), expect(denominator, int))


def _date_or_time(kind: Any, size: int, context: LoadContext, state: object, *zone: object) -> object:
    packed = _bytes(context, state)
    if len(packed) != size:
        raise damaged_error(f"a {kind.__name__} has {len(packed)} bytes")
    if zone and isinstance(zone[0], str):
        raise SourceError(f"the pickle uses the time zone {zone[0][:50]!r}, which is unknown here; pip install tzdata")
    return kind(packed, *zone).replace()  # Unpacking checks no field, but replace() checks them all.


def _timezone(context: LoadContext, offset: object, name: object = None) -> datetime.tzinfo:
    return datetime.timezone(expect(offset, datetime.timedelta))


def _pytz_zone(context: LoadContext, name: object, offset: object = None, *_: object) -> object:
    if offset is None:  # A zone whose offset never changes, such as Etc/GMT+5, is pickled as its name alone.
        return _zone_info(context, name)
    return datetime.timezone(datetime.timedelta(seconds=expect(offset, int)))


def _getattr(context: LoadContext, owner: object, name: object) -> object:
    """A ZoneInfo is pickled as a call of one of its class's methods."""
    if type(owner) is AllowedGlobal and (owner.name, expect(name, str)) == ("zoneinfo.ZoneInfo", "_unpickle"):
        return AllowedGlobal("zoneinfo.ZoneInfo._unpickle", _zone_info)
    if context.trust:
        return trusted.call(getattr, (owner, name))
    raise not_allowed_error("builtins.getattr")


def _zone_info(context: LoadContext, key: object, cached: object = True) -> object:
    context.reserve(1 << 16)  # Looking up a zone can mean reading a file.
    try:
        return zoneinfo.ZoneInfo(expect(key, str))
    except (KeyError, OSError):
        # A pandas column ignores its zone, because its times are in UTC. A datetime refuses this value.
        return key


def _path(kind: type[pathlib.PurePath], context: LoadContext, *parts: object) -> str:
    texts = [expect(part, str) for part in parts]
    context.reserve(sum(BYTES_PER_ITEM + len(text) for text in texts))
    return str(kind(*texts))


def _namespace(context: LoadContext) -> Placeholder:
    """An object that is only a bag of attributes becomes a dict of them."""
    return Placeholder(lambda context, state: expect(state, dict), {})


def _uuid(context: LoadContext) -> Placeholder:
    return Placeholder(lambda context, state: str(uuid.UUID(int=expect(state["int"], int))))


def _reconstructor(context: LoadContext, kind: object, base: object, state: object) -> object:
    """Make an instance of a class, as protocols 0 and 1 do."""
    if context.trust and type(kind) is not AllowedGlobal:
        return trusted.call(trusted.import_global("copyreg", "_reconstructor"), (kind, base, state))
    return objects.call(context, kind, () if state is None else (state,))


CONSTRUCTORS: dict[str, Constructor | None] = {
    # These types may be named, for example as a defaultdict's factory, but never called.
    **{f"builtins.{name}": None for name in ("object", "int", "float", "bool", "str")},
    "builtins.dict": _dict,
    "builtins.list": _list,
    "builtins.tuple": lambda context, items=(): tuple(_check_sequence(context, items)),
    "builtins.set": functools.partial(_set, set),
    "builtins.frozenset": functools.partial(_set, frozenset),
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytearray,
    "builtins.complex": _complex,
    "builtins.range": _range,
    "builtins.slice": Slice,
    "_codecs.encode": _bytes,
    "copyreg._reconstructor": _reconstructor,
    "collections.OrderedDict": _dict,
    "collections.Counter": _dict,
    "collections.defaultdict": lambda context, factory=None: {},
    "collections.deque": _list,
    "decimal.Decimal": _decimal,
    "fractions.Fraction": _fraction,
    "uuid.UUID": _uuid,
    "datetime.date": functools.partial(_date_or_time, datetime.date, 4),
    "datetime.time": functools.partial(_date_or_time, datetime.time, 6),
    "datetime.datetime": functools.partial(_date_or_time, datetime.datetime, 10),
    "datetime.timedelta": lambda context, *parts: datetime.timedelta(*(expect(part, int) for part in parts)),
    "datetime.timezone": _timezone,
    "builtins.getattr": _getattr,
    "zoneinfo.ZoneInfo": None,
    "dateutil.tz.tz.tzutc": lambda context, *_: datetime.UTC,
    "pytz._UTC": lambda context: datetime.UTC,
    "pytz._p": _pytz_zone,
    "pytz.FixedOffset": lambda context, minutes: _pytz_zone(context, "", 60 * expect(minutes, int)),
    "argparse.Namespace": _namespace,
    "types.SimpleNamespace": _namespace,
}
for _module in ("sklearn.utils._bunch", "sklearn.utils", "sklearn.datasets.base"):
    CONSTRUCTORS[f"{_module}.Bunch"] = _dict
for _module in ("pathlib", "pathlib._local"):
    for _name in ("PosixPath", "PurePosixPath"):
        CONSTRUCTORS[f"{_module}.{_name}"] = functools.partial(_path, pathlib.PurePosixPath)
    for _name in ("WindowsPath", "PureWindowsPath"):
        CONSTRUCTORS[f"{_module}.{_name}"] = functools.partial(_path, pathlib.PureWindowsPath)
