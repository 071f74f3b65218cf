"""Notices palette indices that stand for one colour in one file, and for another in the next.

Some encoders number the colours anew in each file. The indices of such masks are not class numbers.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

from imagestore._migrate.commit.target import Target, migration_of, mode_key
from imagestore._migrate.common.types import DecodedBatch, Findings

_PALETTE = "palette:"  # With a field's name after it, this is a key of the manifest's `migration`.

_Colours = dict[int, tuple[int, ...]]


def record_palettes(migration: dict[str, str], batches: list[DecodedBatch]) -> None:
    """Record the colours of the indices that are new in these batches, for later runs."""
    for name in batches[0].by_field():
        origins = [origin for batch in batches for origin in batch.by_field()[name].origins or ()]
        if first_colours := {index: colour for origin in reversed(origins) for index, colour in origin.colours}:
            migration[_PALETTE + name] = json.dumps(sorted((first_colours | _recorded(migration, name)).items()))


def _recorded(migration: dict[str, str], field: str) -> _Colours:
    return {index: tuple(colour) for index, colour in json.loads(migration.get(_PALETTE + field, "[]"))}


class Palettes:
    """The colour that each index of each field has had so far, in this run or an earlier one."""

    def __init__(self, target: Target) -> None:
        migration = migration_of(target.store)
        earlier = {name: _recorded(migration, name) for name in target.fields if mode_key(name) in migration}
        self._colours: dict[str, _Colours] = defaultdict(dict, earlier)
        self._began_with_palette = {name: bool(colours) for name, colours in earlier.items()}

    def check(self, batches: Iterable[DecodedBatch], findings: Findings) -> Iterator[DecodedBatch]:
        """Pass the batches on, and report those whose palettes disagree with earlier ones."""
        for batch in batches:
            for name in batch.by_field():
                self._check_field(name, batch.by_field()[name], findings)
            yield batch
            del batch

    def _check_field(self, name: str, batch: DecodedBatch, findings: Findings) -> None:
        known = self._colours[name]
        # Files that are kept have their palettes still, so nothing is lost.
        report = findings.warn if batch.holds_files else findings.leave_out
        for origin in batch.origins or ():
            if [index for index, colour in origin.colours if known.setdefault(index, colour) != colour]:
                report(
                    f"the palette of the field {name!r}, which gives its indices other colours than earlier "
                    "palettes do, so one number may not be one class"
                )
            has_palette = bool(origin.colours)
            if self._began_with_palette.setdefault(name, has_palette) != has_palette:
                findings.warn(
                    f"the field {name!r} mixes palette and grey files, whose indices and values were taken to be "
                    "the same class numbers"
                )
