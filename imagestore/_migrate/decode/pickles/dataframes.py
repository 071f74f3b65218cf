"""Loads the tables of pandas 0.15 and later as NumPy columns, without importing pandas.

pandas moves its classes from release to release, so they are matched by name, whatever their module.
Times with a zone become UTC.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import numpy as np

from imagestore._base.errors import SourceError
from imagestore._migrate.common.inventory import SERIES_INDEX
from imagestore._migrate.common.types import Array
from imagestore._migrate.decode.pickles.arrays import object_array
from imagestore._migrate.decode.pickles.context import LoadContext, check_keys
from imagestore._migrate.decode.pickles.errors import damaged_error, expect
from imagestore._migrate.decode.pickles.limits import BYTES_PER_ITEM
from imagestore._migrate.decode.pickles.standins import NO_VALUE, Constructor, Intermediate, Placeholder
from imagestore._migrate.decode.pickles.stdlib import Slice
from imagestore._migrate.decode.pickles.table import ColumnDict, series_column

_TIME_UNITS = {7: "s", 8: "ms", 9: "us", 10: "ns"}  # The keys are NumPy's numbers for these units.


class _AxisLabels(Intermediate):
    """Stands for a pandas Index. It has one named array for each level."""

    __slots__ = ("levels", "names")

    def __init__(self, names: list[object], levels: list[Array]) -> None:
        if len(names) != len(levels) or len({len(level) for level in levels}) != 1:
            raise damaged_error("the levels of an index differ in length")
        self.names, self.levels = names, levels

    def __len__(self) -> int:
        return len(self.levels[0])

    def to_value(self) -> Array:
        if len(self.levels) == 1:
            return self.levels[0]
        return np.fromiter(zip(*map(_labels, self.levels), strict=True), object, len(self))

    def is_unnamed_integers(self) -> bool:
        return len(self.names) == 1 and self.names[0] is None and self.levels[0].dtype.kind in "iu"

    def is_default(self) -> bool:
        return self.is_unnamed_integers() and np.array_equal(self.levels[0], np.arange(len(self)))


class _BlockManager(Intermediate):
    """A table's axes, and its columns in blocks of one dtype, each with the positions of its columns."""

    __slots__ = ("axes", "blocks")

    def __init__(self, axes: object, blocks: Sequence[tuple[object, object]]) -> None:
        self.axes, self.blocks = expect(axes, list), blocks


def _column(context: LoadContext, values: object) -> Array:
    if isinstance(values, _AxisLabels):
        context.reserve(BYTES_PER_ITEM * len(values) * len(values.levels))
        return values.to_value()
    array = expect(values, np.ndarray)
    if array.ndim != 1:
        raise damaged_error(f"a column has {array.ndim} axes")
    context.reserve(len(array))
    return array


def _labels(level: Array) -> list[object]:
    return list(level) if level.dtype.kind in "mM" else level.tolist()


def _with_missing(context: LoadContext, values: Array, missing: Array) -> Array:
    if not missing.any():
        return values
    context.reserve(BYTES_PER_ITEM * len(values) + values.nbytes)
    result = values.copy() if values.dtype.kind in "fcmM" else values.astype(object)
    result[missing] = None  # NumPy stores this as NaN or NaT where it can.
    return result


def _decode_categorical(context: LoadContext, categories: object, codes: object) -> Array:
    categories, codes = _column(context, categories), _column(context, codes)
    # The code -1 stands for a missing value.
    if codes.dtype.kind != "i" or (len(codes) and (codes.min() < -1 or codes.max() >= len(categories))):
        raise damaged_error("a categorical column has codes without a category")
    context.reserve(len(codes) * (8 + categories.itemsize))
    if not len(categories):
        return np.full(len(codes), None)
    return _with_missing(context, categories[codes], codes < 0)


def _finish_array(context: LoadContext, state: object) -> Array:
    """Any extension array: categorical, nullable, of strings or times, or backed by Arrow."""
    if isinstance(state, tuple):
        state = state[0] if len(state) == 1 else {"_dtype": state[0], "_ndarray": state[1]}
    state = expect(state, dict)
    keys = [key for key in ("_codes", "_ndarray", "_pa_array", "_data") if key in state]
    values, dtype = expect(state[keys[0]], np.ndarray), state.get("_dtype")
    if "_categories" in state:
        return _decode_categorical(context, state["_categories"], values)
    if isinstance(dtype, dict) and "categories" in dtype:
        return _decode_categorical(context, dtype["categories"], values)
    if "_mask" in state:
        return _with_missing(context, _column(context, values), _column(context, state["_mask"]).astype(bool))
    return values


def _axis_labels(context: LoadContext, kind: object, state: object) -> _AxisLabels:
    state = expect(state, dict)
    name = state.get("name")
    if "levels" in state:
        codes = state["codes"] if "codes" in state else state["labels"]
        context.reserve(16 * BYTES_PER_ITEM * len(expect(codes, list)))
        levels = [
            _decode_categorical(context, *pair) for pair in zip(expect(state["levels"], list), codes, strict=True)
        ]
        return _AxisLabels(list(expect(state["names"], list)[: len(levels) + 1]), levels)
    if "start" in state:
        numbers = range(*(state[key].__index__() for key in ("start", "stop", "step")))
        context.reserve(8 * len(numbers))
        return _AxisLabels([name], [np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.int64)])
    if "left" in state:
        return _AxisLabels([name], [_interval_labels(context, state["left"], state["right"], state["closed"])])
    context.drop_zone(state.get("tz"))
    return _AxisLabels([name], [_column(context, state["data"])])


def _interval_labels(context: LoadContext, left: object, right: object, closed: object) -> Array:
    """Intervals as the text that pandas prints, which is how people know the categories of `pd.cut`."""
    left, right = _column(context, left), _column(context, right)
    if not {left.dtype.kind, right.dtype.kind} <= set("iufmM"):
        raise damaged_error("an interval has ends that are not numbers")
    context.reserve(16 * BYTES_PER_ITEM * len(left))
    brackets = {"left": "[)", "right": "(]", "both": "[]", "neither": "()"}[expect(closed, str)]
    return object_array(context, [f"{brackets[0]}{a}, {b}{brackets[1]}" for a, b in zip(left, right, strict=True)])


def _block_manager(context: LoadContext, blocks: object = None, axes: object = None) -> object:
    return Placeholder(_finish_block_manager) if blocks is None else _BlockManager(axes, expect(blocks, tuple))


def _finish_block_manager(context: LoadContext, state: object) -> _BlockManager:
    state = expect(state, tuple)
    if len(state) < 4:
        raise SourceError("pandas 0.14 or older wrote this table; load it with that pandas and save it as arrays")
    contents = state[3]["0.14.1"]
    blocks = expect(contents["blocks"], list)
    context.reserve(BYTES_PER_ITEM * len(blocks))
    return _BlockManager(contents["axes"], [(block["values"], block["mgr_locs"]) for block in blocks])


def _columns(context: LoadContext, manager: _BlockManager, count: int) -> list[Array]:
    context.reserve(16 * BYTES_PER_ITEM * (count + len(manager.blocks)))
    columns: dict[int, Array] = {}
    for values, placement in manager.blocks:
        block = _column(context, values) if isinstance(values, _AxisLabels) else expect(values, np.ndarray)
        # A slice can end past the last column.
        positions = range(count)[placement.bounds] if isinstance(placement, Slice) else _column(context, placement)
        for position, column in zip(positions, np.atleast_2d(block), strict=True):
            if position.__index__() in columns or column.shape != (len(expect(manager.axes[-1], _AxisLabels)),):
                raise damaged_error("a table's columns do not fit its axes")
            columns[position.__index__()] = column
    if sorted(columns) != list(range(count)):
        raise damaged_error("a table's columns do not fit its axes")
    return [columns[position] for position in range(count)]


def _manager_of(state: object) -> _BlockManager:
    state = expect(state, dict)
    return expect(state.get("_mgr", state.get("_data")), _BlockManager)


def _finish_frame(context: LoadContext, state: object) -> ColumnDict:
    table = _frame_columns(context, state)
    if isinstance(state, dict) and isinstance(attributes := state.get("attrs"), dict):
        table.attribute_names = tuple(key if isinstance(key, str) else "?" for key in attributes)
    return table


def _frame_columns(context: LoadContext, state: object) -> ColumnDict:
    manager = _manager_of(state)
    header, index = (expect(axis, _AxisLabels) for axis in manager.axes)
    names = _labels(_column(context, header))
    check_keys(context, [*names, *index.names])
    frame = ColumnDict(zip(names, _columns(context, manager, len(names)), strict=True))
    if len(frame) < len(names):
        name = collections.Counter(names).most_common(1)[0][0]
        shown = repr(name[:100]) if isinstance(name, str) else "alike"
        raise SourceError(f"the table has several columns named {shown}; rename them and save it again")
    return _with_index(context, frame, index)


def _with_index(context: LoadContext, frame: ColumnDict, index: _AxisLabels) -> ColumnDict:
    context.reserve(8 * len(index))
    if not index.is_default():
        for number, (name, level) in enumerate(zip(index.names, index.levels, strict=True)):
            if name is None:
                name = "index" if len(index.levels) == 1 else f"level_{number}"
            while name in frame:
                name = f"{name}_index" if isinstance(name, str) else "index"
                context.reserve(BYTES_PER_ITEM * len(name))
            frame[name] = level
    return frame


def _finish_series(context: LoadContext, state: object) -> Array | ColumnDict:
    manager = _manager_of(state)
    (values, _), *others = manager.blocks[:2]
    if others:
        raise damaged_error("a series has several columns")
    column, index = _column(context, values), expect(manager.axes[0], _AxisLabels)
    if index.is_default():
        return column
    if not (name := series_column(column, index.levels[0])):
        _report_dropped_index(context, index)
        return column
    if len(column) != len(index):
        raise damaged_error("a series does not fit its index")
    check_keys(context, index.names)
    return _with_index(context, ColumnDict({name: column}), index)


def _report_dropped_index(context: LoadContext, index: _AxisLabels) -> None:
    """Integers without a name are usually the row numbers that a split or a shuffle left behind."""
    if index.is_unnamed_integers():
        context.findings.excepted.add(SERIES_INDEX)
    else:
        context.findings.leave_out(
            "the index of a pandas Series, whose values were taken in order; save it as a DataFrame"
        )


def _timestamp(
    context: LoadContext, value: SupportsIndex, frequency: object = None, zone: object = None, unit: object = 10
) -> object:
    context.drop_zone(zone)
    return np.datetime64(value.__index__(), _TIME_UNITS[expect(unit, int)])  # type: ignore[call-overload]


def _timedelta(context: LoadContext, value: SupportsIndex, unit: object = 10) -> object:
    return np.timedelta64(value.__index__(), _TIME_UNITS[expect(unit, int)])  # type: ignore[call-overload]


def _placeholder_constructor(finish: Constructor, value: object = NO_VALUE) -> Callable[..., Placeholder]:
    return lambda context, *_: Placeholder(finish, value)


def _refuse_column_type(kind: str, fix: str, context: LoadContext, *_: object) -> object:
    raise SourceError(f"the table has {kind} values; convert them with {fix} and save it again")


_EXTENSION_ARRAYS = (
    "Categorical IntegerArray FloatingArray BooleanArray DatetimeArray TimedeltaArray StringArray "
    "ArrowStringArray ArrowStringArrayNumpySemantics StringArrayNumpySemantics ArrowExtensionArray "
    "PandasArray NumpyExtensionArray __pyx_unpickle_NDArrayBacked"
)
_DTYPES = "Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Float32 Float64 Boolean String Arrow Pandas NumpyEA"
_NEVER_CALLED = (
    "Index RangeIndex Int64Index UInt64Index Float64Index NumericIndex MultiIndex CategoricalIndex "
    "DatetimeIndex TimedeltaIndex IntervalIndex PeriodIndex PeriodArray FrozenNDArray"
)

_ignore = _placeholder_constructor(lambda context, state: None, None)

_CONSTRUCTORS: dict[str, Constructor | None] = {
    **dict.fromkeys(_NEVER_CALLED.split()),
    **dict.fromkeys(_EXTENSION_ARRAYS.split(), _placeholder_constructor(_finish_array)),
    **{f"{name}Dtype": _ignore for name in _DTYPES.split()},
    **dict.fromkeys(("_new_Index", "_new_DatetimeIndex", "_new_IntervalIndex"), _axis_labels),
    **dict.fromkeys(("BlockManager", "SingleBlockManager"), _block_manager),
    **dict.fromkeys(("Timestamp", "_unpickle_timestamp"), _timestamp),
    **dict.fromkeys(("Timedelta", "_timedelta_unpickle"), _timedelta),
    **dict.fromkeys(("__nat_unpickle", "_nat_unpickle"), lambda context, *_: None),
    **dict.fromkeys(
        ("Period", "PeriodDtype", "_new_PeriodIndex"),
        functools.partial(_refuse_column_type, "period", "astype(str)"),
    ),
    **dict.fromkeys(
        ("Interval", "IntervalArray", "__pyx_unpickle_IntervalMixin"),
        functools.partial(_refuse_column_type, "interval", "astype(str)"),
    ),
    "SparseArray": functools.partial(_refuse_column_type, "sparse", "sparse.to_dense()"),
    "DatetimeTZDtype": _placeholder_constructor(lambda context, state: context.drop_zone(state), None),
    "CategoricalDtype": _placeholder_constructor(lambda context, state: expect(state, dict)),
    "DataFrame": _placeholder_constructor(_finish_frame),
    "Series": _placeholder_constructor(_finish_series),
    "_unpickle_block": lambda context, values, placement, axes: (values, placement),
    "new_block": lambda context, values, placement, *_: (values, placement),
}


def find_constructor(module: str, name: str) -> Constructor | None:
    """The constructor for a name in pandas, or None if it is never called. An unknown name is a KeyError."""
    if module.endswith(".offsets"):  # These classes give an index's frequency.
        return _ignore
    return _CONSTRUCTORS[name]
