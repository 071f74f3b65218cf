"""Reads pickles, joblib dumps and `torch.save` files without running code from them.

The opcodes are interpreted here rather than by `pickle`. Overriding `find_class` would stop imports,
but `pickle` still lets a small file edit the objects it is handed, fill memory through a memo index, or
crash the interpreter by hashing a deep tuple.

`stream` runs the `machine` on each dump of a file, and `finalize` checks the result. `allowlist` holds the
classes and functions that a pickle may name. Their constructors are in a module for each library: `stdlib`,
`arrays`, `dataframes`, `arrow`, `tensors` and `pillow`.
"""

from imagestore._migrate.decode.pickles.sniff import looks_like_pickle
from imagestore._migrate.decode.pickles.stream import load_one_pickle, load_pickles
from imagestore._migrate.decode.pickles.table import ColumnDict, series_column
from imagestore._migrate.decode.pickles.torch_zip import load_torch_zip, torch_folder

__all__ = [
    "ColumnDict",
    "load_one_pickle",
    "load_pickles",
    "load_torch_zip",
    "looks_like_pickle",
    "series_column",
    "torch_folder",
]
