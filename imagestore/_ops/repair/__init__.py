"""Making a damaged store sound again. What is taken out of it goes into a folder, and nothing is deleted."""

import contextlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from imagestore._base import fileio
from imagestore._base.errors import DamagedStoreError
from imagestore._format.manifest import INDEX_FOLDER, MANIFEST, SPARE_MANIFEST, Manifest, encode_manifest
from imagestore._ops.repair.manifest import require_remains
from imagestore._ops.repair.plan import Plan, make_plan
from imagestore._ops.verify import bad_sectors_as_damage
from imagestore._storage.local import LocalFolder
from imagestore._write import cleanup, writer
from imagestore._write.lineage import Author
from imagestore._write.lock import locked
from imagestore._write.transaction import Transaction

LOST_IDS = "lost-ids.json"


def plan_repair(root: Path) -> Plan:
    """What `repair` would do. This only reads."""
    require_remains(root)
    return make_plan(LocalFolder(root, mapped=False))


def repair(root: Path, approve: Callable[[Plan], None]) -> tuple[Plan, Path | None]:
    """Repair a store, unless `approve` raises. Returns the plan, and the folder with what was taken out, if any."""
    require_remains(root)
    folder = LocalFolder(root, mapped=False)
    with locked(folder), fileio.translate_os_errors(root, "Nothing has been deleted, and repair can be run again."):
        if cleanup.has_committed_replacement(folder):
            cleanup.settle_replacement(folder)
        plan, rescue = make_plan(folder), _Rescue(root)
        approve(plan)
        if plan.steps:
            _carry_out(folder, plan, rescue)
        else:
            cleanup.keep_spare(folder)
    return plan, rescue.path if rescue.path.exists() else None


class _Rescue:
    """A new folder in the store, for the files that a repair replaces or gives up."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.path = next(path for number in itertools.count(1) if not (path := root / f"repair-{number}").exists())

    def write(self, name: str, data: bytes) -> None:
        fileio.make_folder((self.path / name).parent)
        fileio.replace(self.path / name, data)
        fileio.sync_folder((self.path / name).parent)

    def move(self, path: Path) -> None:
        target = self.path / path.relative_to(self._root)
        fileio.make_folder(target.parent)
        fileio.retry_while_locked(lambda: fileio.rename(path, target))
        fileio.sync_folder(target.parent)


def _carry_out(folder: LocalFolder, plan: Plan, rescue: _Rescue) -> None:
    """Each step leaves a store that is no worse than before, and that a second repair finishes."""
    manifest = plan.found
    if plan.restores_manifest:
        for name in (MANIFEST, SPARE_MANIFEST):
            with contextlib.suppress(DamagedStoreError), bad_sectors_as_damage():
                if (text := folder.read(name)) != encode_manifest(manifest):
                    rescue.write(f"{name}.replaced", text)
        writer.commit(folder, manifest)  # Otherwise a second repair could take the files of this one for a commit.
    if plan.edits_store:
        for name in (MANIFEST, SPARE_MANIFEST):  # With both, copying the folder back undoes the repair.
            rescue.write(name, encode_manifest(plan.found))
        if plan.lost_ids:
            rescue.write(LOST_IDS, json.dumps(plan.lost_ids).encode())
        manifest = _prepare_edit(folder, plan, rescue)
    needed_until_commit = {folder.root / INDEX_FOLDER / name for name in plan.sound_index_files}
    for path in cleanup.leftover_files(folder, manifest):
        if path in needed_until_commit:
            rescue.write(f"{INDEX_FOLDER}/{path.name}", folder.read(f"{INDEX_FOLDER}/{path.name}"))
        else:
            rescue.move(path)
    if plan.edits_store:
        writer.commit(folder, manifest)
    # Only now can no reader take the zeros for pixels.
    for name, size in plan.short_segments.items():
        with contextlib.closing(fileio.WritableFile(folder.path(name), new=False)) as file:
            file.resize(size)
            file.sync()
    writer.clean_up_or_warn(folder, manifest)


def _prepare_edit(folder: LocalFolder, plan: Plan, rescue: _Rescue) -> Manifest:
    """Write the new index files, and return a manifest that has no earlier snapshots but the tagged ones."""
    history = folder.root / plan.found.history_name(plan.found.generation)
    if history.exists():
        rescue.move(history)
    with contextlib.closing(Transaction(folder, plan.base, list(plan.index.parts))) as transaction:
        transaction.edit(plan.index)
        manifest = transaction.prepare(Author())
    fileio.remove(history)
    return replace(manifest, oldest_generation=manifest.generation)
