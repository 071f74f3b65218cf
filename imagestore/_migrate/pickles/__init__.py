"""Reads pickles, joblib dumps and `torch.save` files without running code from them.

The opcodes are interpreted here rather than by `pickle`. Overriding `find_class` would stop imports,
but `pickle` still lets a small file edit the objects it is handed, fill memory through a memo index, or
crash the interpreter by hashing a deep tuple.
"""

from imagestore._migrate.pickles.dumps import load_only_pickle, load_pickles
from imagestore._migrate.pickles.plain import Frame, series_column
from imagestore._migrate.pickles.sniff import looks_like_pickle
from imagestore._migrate.pickles.torch_zip import is_torch_zip, load_torch_zip

__all__ = [
    "Frame",
    "is_torch_zip",
    "load_only_pickle",
    "load_pickles",
    "load_torch_zip",
    "looks_like_pickle",
    "series_column",
]
