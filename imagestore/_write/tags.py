"""Tags: the names that they may have, and what `prune` keeps for the versions that they name."""

from collections.abc import Collection

from msgspec.structs import replace

from imagestore._base.errors import BadValueError, DamagedStoreError
from imagestore._format.manifest import INDEX_FOLDER, Manifest, by_folder
from imagestore._read.snapshot import read_history
from imagestore._storage.folder import Folder

_LONGEST_NAME = 200


def check_new_tag(tags: Collection[str], name: object, location: str) -> None:
    """Refuse a name that a store with these tags cannot give to a further version."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise BadValueError(f"{name!r:.60} cannot name a version.", "Use a short text, as in 'v1'.")
    if name in tags:
        raise BadValueError(f"{location} already has the tag {name!r}.", "Use another name, or untag that one first.")


def _tagged_versions(folder: Folder, latest: Manifest) -> list[Manifest]:
    versions = []
    for tag, generation in latest.tags.items():
        try:
            versions.append(read_history(folder, latest, generation))
        except DamagedStoreError as error:
            raise DamagedStoreError(
                f"{error} The version {tag!r} needs this file, and store.untag({tag!r}) gives that up."
            ) from None
    return versions


def tagged_files(folder: Folder, latest: Manifest) -> set[str]:
    """The names, within the store, of the index files and manifests that tagged versions need."""
    names = set(map(latest.history_name, latest.tags.values()))
    for version in _tagged_versions(folder, latest):
        names.update(f"{INDEX_FOLDER}/{file.name}" for file in version.index.files)
    return names


def without_history(folder: Folder, latest: Manifest) -> Manifest:
    """The manifest once it is pruned."""
    needed = {name for version in _tagged_versions(folder, latest) for name in by_folder(version.fields)}
    dropped = tuple(name for name in latest.dropped if name in needed)
    return replace(latest, oldest_generation=latest.generation, dropped=dropped)
