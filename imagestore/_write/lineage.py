"""Recording who made each stretch of commits, so that copies of a store that then grew apart can be told apart."""

import os
import secrets

from msgspec.structs import replace

from imagestore._format.manifest import Manifest

LONGEST_LINEAGE = 200  # A handle that is more writers behind than this is no longer checked.


class Author:
    """One writer. Its commits share an entry of the lineage for as long as each follows straight on the last."""

    def __init__(self) -> None:
        self._last: object = None  # This is the `_state` that its last commit left.

    def sign(self, base: Manifest, manifest: Manifest, *, ends_generation: bool) -> Manifest:
        """`manifest`, which is to follow `base`, with a lineage that covers it and any generation that it opens."""
        if manifest.position == base.position and not ends_generation:
            return manifest
        if self._last != _state(base):
            entry = (*base.position, secrets.token_hex(4))
            manifest = replace(manifest, lineage=(*base.lineage, entry)[-LONGEST_LINEAGE:])
        self._last = _state(replace(manifest, generation=manifest.generation + ends_generation))
        return manifest


def _state(manifest: Manifest) -> object:
    return os.getpid(), manifest.position, manifest.lineage[-1:]  # A forked child is another writer.
