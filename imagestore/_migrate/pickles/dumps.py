"""The dumps of a stream, one after another.

Each call of `pickle.dump` numbers its objects from 0. A reused Pickler counts on, and refers back to
earlier dumps. From protocol 4 those numbers are implicit, so reading a file the wrong way gives wrong
values rather than an error. Two signs tell the kinds apart:

- only a reused Pickler refers to an object that its dump has not defined;
- only a fresh one spells out a class or function that an earlier dump has spelled out.

Dumps are taken as fresh, and their memos dropped, until the first sign. The stream is then read again
from the last dump that is known to be fresh, with one memo.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO

from imagestore._errors import SourceError
from imagestore._migrate.pickles.job import Job
from imagestore._migrate.pickles.limits import Refusal, truncated
from imagestore._migrate.pickles.machine import Machine, MissingMemo
from imagestore._migrate.pickles.names import find
from imagestore._migrate.pickles.plain import make_plain
from imagestore._migrate.pickles.reader import Reader
from imagestore._migrate.pickles.tensors import LEGACY_MAGIC, load_legacy

_FIRST_OPCODES = b"\x80()]}cghjFGIJKLMNSTUVX"  # PROTO, or before protocol 2 any that needs no stack


def load_pickles(stream: BinaryIO, *, trust: bool = False) -> Iterator[object]:
    """Yield each dump of a seekable stream, from its position on, as plain values.

    These are builtin containers, strings, numbers and dates, NumPy arrays (which may be read-only) and
    scalars, PIL images and `Frame`s. With `trust`, unlisted classes are imported and run.

        with open("batch.pkl", "rb") as stream:
            for batch in load_pickles(stream):
                print(type(batch))
    """
    try:
        reader = Reader(stream)
        if reader.at_end():
            raise Refusal("the pickle is empty; copy, download or save it again")
        dumps = _Dumps(Job(reader, find, trust))
        yield dumps.next()
        while not reader.at_end():
            yield dumps.next()
    except EOFError:  # a decompressor's word for it
        raise truncated() from None


class _Dumps:
    __slots__ = ("first", "job", "looked_ahead", "memo", "names")

    def __init__(self, job: Job) -> None:
        self.job = job
        self.first = 0  # where the earliest dump starts that may share a memo with the next
        self.names: set[tuple[str, str]] = set()  # spelled out since then
        self.memo: dict[int, Any] | None = None  # kept only for a reused Pickler
        self.looked_ahead = False

    def next(self) -> object:
        job, reader = self.job, self.job.reader
        start = reader.tell()
        if start:
            self._refuse_garbage()
        value = self._load_fresh(start) if self.memo is None else self._load_shared(start)
        if type(value) is int and value == LEGACY_MAGIC:
            value = load_legacy(job, reader)
            self.first, self.names, self.memo = reader.tell(), set(), None
        return make_plain(job, value)

    def _refuse_garbage(self) -> None:
        reader = self.job.reader
        if reader.data[reader.pos] not in _FIRST_OPCODES:
            raise Refusal(
                f"the pickle is followed at byte {reader.tell():,} by data that is no pickle; "
                "it may have been overwritten by a shorter one, so save it again"
            )

    def _load_fresh(self, start: int) -> object:
        machine = Machine(self.job, {})
        try:
            value = machine.run()
        except SourceError as error:
            if isinstance(error, Refusal) or start == self.first or not machine.recalls:
                raise
        else:
            if start == self.first or not machine.names.isdisjoint(self.names):
                self.first, self.names = start, machine.names
                return value
            if not machine.recalls or not self._reused_later(self.names | machine.names):
                self.names |= machine.names
                return value
        self._read_again(start)
        return self._load_shared(start)

    def _reused_later(self, names: set[tuple[str, str]]) -> bool:
        """The dump just read shows neither sign, so look for one in those after it."""
        if self.looked_ahead:
            return False
        self.looked_ahead = True
        reader, spent = self.job.reader, self.job.spent
        position = reader.tell()
        try:
            while not reader.at_end():
                machine = Machine(self.job, {})
                machine.run()
                if not machine.names.isdisjoint(names):
                    break
                names |= machine.names
        except SourceError as error:  # any other is raised when its turn comes
            return isinstance(error, MissingMemo)
        finally:
            reader.seek(position)
            self.job.spent = spent
        return False

    def _read_again(self, end: int) -> None:
        reader = self.job.reader
        reader.seek(self.first)
        self.memo, self.names = {}, set()
        while reader.tell() < end:
            self._load_shared(reader.tell())

    def _load_shared(self, start: int) -> object:
        machine = Machine(self.job, self.memo or {})
        failure = None
        try:
            value = machine.run()
        except SourceError as error:
            if isinstance(error, Refusal) or not machine.recalls:
                raise
            failure = error.args
        if failure or not machine.names.isdisjoint(self.names):  # a new Pickler has taken over
            self.job.reader.seek(start)
            machine, self.names = Machine(self.job, {}), set()
            try:
                value = machine.run()
            except MissingMemo as error:
                raise SourceError(*failure or error.args) from None
        self.memo = machine.memo
        self.names |= machine.names
        return value
