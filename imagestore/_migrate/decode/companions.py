"""Decodes a source's companions, and hands their images to the source's own, one for one."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice

from imagestore._base.errors import SourceError
from imagestore._migrate.common import columns
from imagestore._migrate.common.errors import prefixed_error
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Companion, DecodedBatch, Findings, Source
from imagestore._migrate.decode.fields import DecodedImage, attach_fields, field_options, images_of
from imagestore._migrate.find.companion_records import record_companions
from imagestore._migrate.pair.match import best_rules, relative_name

_FROM_PATHS = frozenset({"folder", "member", "split"})  # The image has these columns from its own path.

DecodeFile = Callable[[Source, Options, Findings], Iterator[DecodedBatch]]


def decode_with_companions(
    decode: DecodeFile, source: Source, options: Options, findings: Findings
) -> Iterator[DecodedBatch]:
    """The batches that `decode` gives for the source, with a field from each of its companions."""
    for name, file in source.companions:
        if file.size < 0 and not os.path.lexists(file.path):
            raise SourceError(
                f"{source.path}: its field {name!r}, {file.path}, is missing.",
                f"If it was moved, run migrate again with --field {name}= and its new folder.",
            )
    findings.companions = record_companions(source)
    # Skipping a part of one file would shift all the later pairs, so only the files can be skipped, and together.
    options = replace(options, skip_errors=False)
    batches = decode(source, options, findings)
    first = list(islice(batches, 2))
    is_single = sum(map(len, first)) == 1
    # A key that comes from a file's name must be the same on both sides.
    files = [Companion(name, file._replace(name=source.name, folders=())) for name, file in source.companions]
    streams = [_read(decode, companion, options, findings, is_single=is_single) for companion in files]
    differences: dict[str, object] = {}  # A field's keys must all differ from the images' keys in the same way.
    for batch in chain(first, batches):
        fields = {}
        keys = columns.texts_of(batch.keys)
        for (name, file), stream in zip(source.companions, streams, strict=True):
            found = list(islice(stream, len(batch)))
            if len(found) < len(batch):
                raise SourceError(f"{source.path}: has more images than its partner, {file.path}.")
            for key, (partner_key, _) in zip(keys, found, strict=True):
                difference = () if is_single else _difference(key, partner_key)
                if difference is None or difference != differences.setdefault(name, difference):
                    raise SourceError(
                        f"{source.path}: has the image {key} where its partner, {file.path}, has {partner_key}.",
                        "Give both the same images in the same order, or unpack them into folders.",
                    )
            fields[name] = [image for _, image in found]
        try:
            paired = list(attach_fields(batch, fields, options, findings))
        except SourceError as error:
            partners = ", ".join(file.path for _, file in source.companions)
            raise prefixed_error(f"{source.path} (with {partners})", error) from error
        yield from paired
    for (_, file), stream in zip(source.companions, streams, strict=True):
        if next(stream, None):
            raise SourceError(f"{source.path}: has fewer images than its partner, {file.path}.")


def _read(
    decode: DecodeFile, companion: Companion, options: Options, findings: Findings, *, is_single: bool
) -> Iterator[tuple[str, DecodedImage]]:
    """Each image of a companion, with its key. Once they end, `findings` has all that there is to say of the file."""
    batches, own = _start(decode, companion, options, is_single=is_single)
    for batch in batches:
        for name in sorted(batch.columns.keys() - _FROM_PATHS):
            own.leave_out(f"the column {name!r}")
        yield from zip(columns.texts_of(batch.keys), images_of(batch), strict=True)
    findings.include(own, f"in its field {companion.field!r}, ")


def _start(
    decode: DecodeFile, companion: Companion, options: Options, *, is_single: bool
) -> tuple[Iterator[DecodedBatch], Findings]:
    """Start to decode a companion. If its axes are in doubt, try it as grey and with the image's --shape and --layout.

    Trying is safe, since a wrong reading gives another count or size than the image has, and is then refused.
    """
    plain = replace(field_options(options, companion.field), ids=options.ids)
    as_grey = replace(plain, layout="HW", shape=options.shape if len(options.shape or ()) == 2 else None)
    as_image = replace(plain, layout=options.layout, shape=options.shape)
    attempts = [as_image, as_grey] if is_single else [as_grey, as_image]
    attempts = [*attempts, plain] if options.shape else [plain, *attempts]
    errors = []
    for attempt in dict.fromkeys(attempts):
        own = Findings()
        batches = decode(companion.file, attempt, own)
        try:
            return chain(list(islice(batches, 1)), batches), own
        except SourceError as error:
            errors.append(error)
            if error.flag not in ("--layout", "--shape"):
                break
    raise errors[0]


def _difference(key: str, partner_key: str) -> tuple[object, ...] | None:
    """How partners' keys differ, as images/a/1.jpg and masks/a/1_mask.png do. It is None if they are no partners."""
    if key == partner_key:
        return ()
    name, partner_name = relative_name(key), relative_name(partner_key)
    tops = name.folders[:1], partner_name.folders[:1]
    rules = best_rules(
        [name._replace(folders=name.folders[1:])], [partner_name._replace(folders=partner_name.folders[1:])]
    )
    return (rules[0], None if tops[0] == tops[1] else tops) if rules else None
