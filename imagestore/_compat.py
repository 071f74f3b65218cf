"""Loading the pickles of release 0.1, which name private modules and hold the attributes of private classes.

Later pickles hold plain values, and nearly all name only public classes. docs/architecture.md lists the others.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from imagestore._feed.options import SampleOptions
from imagestore._feed.sample_reader import SampleReader
from imagestore._ops.to_dask import LazyCrops
from imagestore._read.selection import Selection
from imagestore._storage.remote.url import Url
from imagestore._store import ImageStore


class _Attributes(dict[str, Any]):
    """Stands in for an object of which only the attributes matter."""

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.update(attributes)


class _LocalFolder(dict[str, Any]):
    def __setstate__(self, old: dict[str, Any]) -> None:
        self.update(folder=str(old["root"]), mmap=old["mapped"])


class _ForeignFile(dict[str, Any]):
    def __setstate__(self, old: dict[str, Any]) -> None:
        self.update(file=str(old["path"]), dataset=old["dataset"], mmap=old["mapped"])


def _remote_folder(url: Url, options: dict[str, Any]) -> dict[str, Any]:
    return {"url": url.with_user + url.query, "storage_options": options}


def _selection_state(storage: dict[str, Any], pin: tuple[Any, ...], positions: object, field: str) -> dict[str, Any]:
    snapshot = dict(zip(("uuid", "generation", "rows", "columns"), pin, strict=True))
    return {"storage": storage, "snapshot": snapshot, "positions": positions, "field": field}


def _selection(*old: Any) -> Selection:
    return Selection.from_state(_selection_state(*old))


class _Crops(LazyCrops):
    def __setstate__(self, old: dict[str, Any]) -> None:
        kept = {name: old[name] for name in ("_opened", "_region", "shape", "ndim", "dtype")}
        vars(self).update(kept, _selection_state=old.get("_selection_state") or _selection_state(*old["_arguments"]))


def _store(kind: type[ImageStore], selection: Selection, is_view: bool) -> ImageStore:
    return kind._from_selection(selection, is_view=is_view)


class _Source(SampleReader):
    def __setstate__(self, old: dict[str, Any]) -> None:
        outputs = old["_outputs"].items()
        flips = {(False, True): "horizontal", (True, False): "vertical", (True, True): "both"}
        options = SampleOptions(
            crop=old["_crop"],
            columns=old["columns"],
            fields=list(old["_fields"])[1:],
            flip=flips.get(old["_flips"]),
            coordinates=old["_coordinates"],
            pad={name: output.pad for name, output in outputs},
            layout={name: "CHW" if output.planar else None for name, output in outputs},
            dtype={name: output.dtype for name, output in outputs},
            normalize={name: output.scaling for name, output in outputs},
        )
        super().__init__(old["_selection"], options, old["where"])


def upgrade_dataset_state(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a PyTorch dataset, whichever release pickled them."""
    state = dict(state)
    if "_tensors" in state:
        state["_missing"] = state.pop("_tensors")._missing
    return state


# What each old module held: either the module that has all of it now, or a stand-in or a new place for each name.
_OLD_MODULES: dict[str, str | dict[str, object]] = {
    "_curate.stats": "imagestore",
    "_dask": {"Crops": _Crops},
    "_errors": "imagestore._base.errors",
    "_feed.feed": {"Progress": _Attributes},
    "_feed.numbering": {"Numbering": SimpleNamespace},
    "_feed.output": {"Output": SimpleNamespace},
    "_feed.schedule": {"Schedule": "imagestore._feed.sampler:Sampler"},
    "_feed.source": {"Source": _Source},
    "_feed.tensors": {"Sample": "imagestore._torch.collate:Sample", "Tensors": SimpleNamespace},
    "_folder": {"LocalFolder": _LocalFolder, "MissingFileError": "imagestore._storage.folder:MissingFileError"},
    "_foreign": {"ForeignFile": _ForeignFile},
    "_layout": "imagestore",
    "_region": "imagestore",
    "_remote.failures": "imagestore._storage.remote.failures",
    "_remote.folder": {"RemoteFolder": _remote_folder},
    "_remote.url": {"Url": Url},
    "_selection": {"_reopen": _selection},
    "_store.handle": {"_unpickled": _store},
}


def _look_up(contents: str | dict[str, object], name: str) -> object:
    found = f"{contents}:{name}" if isinstance(contents, str) else contents.get(name)
    if found is None or name.startswith("__"):
        raise AttributeError(name)
    return pkgutil.resolve_name(found) if isinstance(found, str) else found


def register_old_modules() -> None:
    """Let `pickle` find the old names. It imports `imagestore` before any module inside it, so this has run by then."""
    for name, contents in _OLD_MODULES.items():
        module = sys.modules.setdefault(f"imagestore.{name}", ModuleType(f"imagestore.{name}"))
        vars(module)["__getattr__"] = partial(_look_up, contents)
