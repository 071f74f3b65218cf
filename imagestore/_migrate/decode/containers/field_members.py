"""Takes the members that `--field` names out of a WebDataset, as 7.mask.png is for the image 7.jpg."""

import io
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from imagestore._migrate.common.signatures import SIGNATURE_BYTES, image_format
from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.containers.arrays import NPY
from imagestore._migrate.decode.containers.webdataset import Member, group_samples, member_name


class FieldMembers:
    """`keys` are the members that hold fields, and `images` the one that holds the main image, if it was named."""

    def __init__(self, keys: Sequence[str], images: str | None, findings: Findings) -> None:
        self._keys, self._images, self._findings = keys, images, findings
        self._values: dict[str, dict[str, bytes | None]] = {}

    def without_fields(self, members: Iterator[Member]) -> Iterator[Member]:
        """The other members. One that cannot be paired has the reason in place of its content."""
        if not self._keys and self._images in (None, "*"):
            yield from members
            return
        for sample in group_samples(map(_load_if_image, members) if self._keys else members):
            yield from self._split(sample)

    def values_of(self, name: str) -> dict[str, bytes | None]:
        """The encoded fields of the member that was just yielded. One that its sample lacks is None."""
        return self._values.pop(name, {})

    def _split(self, sample: list[Member]) -> Iterator[Member]:
        if len(sample) == 1 and not self._keys:
            yield sample[0]
            return
        fields = {key: [member for member in sample if _is_named(member, key)] for key in self._keys}
        taken = [member for found in fields.values() for member in found]
        others = [member for member in sample if member not in taken]
        images = [member for member in others if _holds_image(member[1])]
        if chosen := [member for member in images if self._images and _is_named(member, self._images)]:
            for member in [member for member in images if member not in chosen]:
                self._findings.leave_out(f"the members named {member_name(member[0])}, which no flag names")
                others.remove(member)
            images = chosen
        names = ", ".join(name for name, _ in images + taken)
        if taken and not images:
            yield from ((name, "is a field, and has no image next to it.") for name, _ in taken)
        elif taken and len(images) > 1:
            yield images[0][0], f"is one of several images ({names}). Choose the main one with --images."
            return
        elif any(len(found) > 1 for found in fields.values()):
            yield images[0][0], f"has too many partners ({names}). Give --field the member's extension too."
            return
        elif unreadable := [member for member in taken if isinstance(member[1], str)]:
            yield from unreadable
            return
        elif images:
            for name, _ in images:
                self._values[name] = {key: _bytes_of(found) for key, found in fields.items()}
        yield from others


def _is_named(member: Member, name: str) -> bool:
    """Whether 7.mask.png is meant, which the names `mask` and `mask.png` both do."""
    return name in (member_name(member[0]), member_name(member[0]).rpartition(".")[0])


def _holds_image(content: BinaryIO | str) -> bool:
    if isinstance(content, str):
        return False
    head = content.read(SIGNATURE_BYTES)
    content.seek(0)
    return head.startswith(NPY) or image_format(head) is not None


def _load_if_image(member: Member) -> Member:
    name, content = member
    if isinstance(content, io.BytesIO | str) or not _holds_image(content):
        return member
    return name, io.BytesIO(content.read())


def _bytes_of(found: list[Member]) -> bytes | None:
    return next((content.getvalue() for _, content in found if isinstance(content, io.BytesIO)), None)
