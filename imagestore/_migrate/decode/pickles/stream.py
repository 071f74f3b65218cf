"""Loads the dumps of a stream, one after another.

Each call of `pickle.dump` numbers its objects from 0. A reused Pickler keeps counting, and refers to
earlier dumps. From protocol 4 those numbers are implicit, so reading a file the wrong way gives wrong
values rather than an error. Two signs tell the kinds apart:

- only a reused Pickler refers to an object that its dump has not defined;
- only a fresh one names a class or function that an earlier dump has named.

Dumps are taken as fresh, and their memos dropped, until the first sign. The stream is then read again,
with one memo, from the last dump that is known to be fresh or from one of its neighbours. Where there
is no sign and the two readings differ, `ambiguity` refuses the file.
"""

from collections.abc import Iterator
from typing import BinaryIO

from imagestore._base.errors import SourceError
from imagestore._migrate.decode.pickles.allowlist import find_global
from imagestore._migrate.decode.pickles.ambiguity import MemoAmbiguityCheck, ambiguous_memo_error
from imagestore._migrate.decode.pickles.context import Caller, LoadContext
from imagestore._migrate.decode.pickles.errors import MissingMemoError, TruncatedError, as_source_error, truncated_error
from imagestore._migrate.decode.pickles.finalize import finalize
from imagestore._migrate.decode.pickles.machine import PROTO, Machine
from imagestore._migrate.decode.pickles.reader import ByteReader
from imagestore._migrate.decode.pickles.sniff import looks_like_pickle
from imagestore._migrate.decode.pickles.tensors import LEGACY_MAGIC, load_legacy

# A dump starts with PROTO or, before protocol 2, with an opcode that takes nothing from the stack.
_FIRST_OPCODES = b"\x80()]}cghjFGIJKLMNSTUVX"

# This many dumps without classes may precede a Pickler's first array. That Pickler may or may not have written them.
_MAX_HEADER_DUMPS = 3
# Reading again counts against the limit on expansion, so that a file cannot cause it at every dump.
_REPLAY_COST_PER_BYTE = 32


def load_pickles(stream: BinaryIO, caller: Caller) -> Iterator[object]:
    """Yield each dump of a seekable stream, from its position on, as plain values.

    These are builtin containers, strings, numbers and dates, NumPy arrays (which may be read-only) and
    scalars, PIL images and `ColumnDict`s.
    """
    try:
        reader = ByteReader(stream)
        if reader.at_end():
            raise SourceError("the pickle is empty; copy, download or save it again")
        dumps = _DumpLoader(LoadContext(reader, find_global, caller))
        yield dumps.load_next()
        while _has_more(reader):
            yield dumps.load_next()
    except SourceError:
        raise
    except Exception as error:
        raise as_source_error(error) from error


def load_one_pickle(stream: BinaryIO, caller: Caller) -> object:
    """The dump at the stream's position. The stream is left just past it."""
    start, reader = stream.tell(), ByteReader(stream)
    try:
        if reader.at_end():
            raise truncated_error()
        value = _DumpLoader(LoadContext(reader, find_global, caller)).load_next()
    except SourceError:
        raise
    except Exception as error:
        raise as_source_error(error) from error
    stream.seek(start + reader.tell())
    return value


def _has_more(reader: ByteReader) -> bool:
    reader.refill()
    return reader.data[reader.pos : reader.pos + 3] not in (b"", b"\n", b"\r\n")  # Editors add a final newline.


class _DumpLoader:
    """Loads each dump with a fresh or a shared memo, as the module's docstring describes."""

    __slots__ = (
        "ambiguity",
        "context",
        "globals_seen",
        "has_looked_ahead",
        "has_protocol",
        "memo",
        "pickler_starts",
        "recent_starts",
    )

    def __init__(self, context: LoadContext) -> None:
        self.context = context
        self.has_protocol = False  # This is true if the last dump started with PROTO.
        self.recent_starts: list[int] = []  # The last few dumps start here, the latest first.
        self.pickler_starts: list[int] = []  # The current Pickler may have started here, the likeliest first.
        self.globals_seen: set[tuple[str, str]] = set()  # The current Pickler's dumps have named these.
        self.memo: dict[int, object] | None = None  # This is kept only for a reused Pickler.
        self.has_looked_ahead = False
        self.ambiguity = MemoAmbiguityCheck()

    def load_next(self) -> object:
        reader = self.context.reader
        start = reader.tell()
        if start:
            self._check_next_is_pickle()
        self.has_protocol = reader.data[reader.pos] == PROTO
        if self.memo is None:
            value = self._load_with_fresh_memo(start)
        else:
            value = self._load_with_shared_memo(start, self.memo)
        self.recent_starts = [start, *self.recent_starts[: _MAX_HEADER_DUMPS - 1]]
        if type(value) is int and value == LEGACY_MAGIC:
            value = load_legacy(self.context, reader)
            self.recent_starts, self.pickler_starts, self.globals_seen, self.memo = [], [], set(), None
        return finalize(self.context, value)

    def _check_next_is_pickle(self) -> None:
        reader = self.context.reader
        head = reader.data[reader.pos : reader.pos + 512]
        drops_protocol = self.has_protocol and head[0] != PROTO
        if head[0] not in _FIRST_OPCODES or (drops_protocol and not looks_like_pickle(head)):
            raise SourceError(
                f"the pickle is followed at byte {reader.tell():,} by data that is no pickle; "
                "it may have been overwritten by a shorter one, so save it again"
            )

    def _load_with_fresh_memo(self, start: int) -> object:
        reader = self.context.reader
        reader.refill()
        has_implicit_memo = reader.data.startswith((b"\x80\x04", b"\x80\x05"), reader.pos)
        machine = Machine(self.context, {})
        try:
            value = machine.run()
        except SourceError as error:
            if isinstance(error, TruncatedError) or not self.pickler_starts or not machine.memo_reads:
                raise
            return self._replay(start, None if isinstance(error, MissingMemoError) else error)
        repeats_a_global = not machine.globals.isdisjoint(self.globals_seen)
        self.ambiguity.is_known_fresh |= repeats_a_global
        is_ambiguous = has_implicit_memo and self.ambiguity.is_ambiguous(machine)
        if has_implicit_memo and (start or not reader.at_end()):
            self.ambiguity.record(machine)
        if not self.pickler_starts or repeats_a_global:
            self.pickler_starts, self.globals_seen = [start, *self.recent_starts], machine.globals
            return value
        has_first_globals = bool(machine.globals) and not self.globals_seen
        if len(self.pickler_starts) <= 2 * _MAX_HEADER_DUMPS or has_first_globals:
            self.pickler_starts.append(start)
        self.globals_seen |= machine.globals
        if machine.memo_reads and self._later_dump_shows_reuse():
            return self._replay(start, None)
        if is_ambiguous and not self.ambiguity.is_known_fresh:
            raise ambiguous_memo_error(start)
        return value

    def _later_dump_shows_reuse(self) -> bool:
        """Whether a later dump shows that the Pickler was reused. The stream is searched only once."""
        if self.has_looked_ahead:
            return False
        self.has_looked_ahead = True
        reader, globals_seen = self.context.reader, set(self.globals_seen)
        position, reserved_bytes = reader.tell(), self.context.reserved_bytes
        try:
            while not reader.at_end():
                machine = Machine(self.context, {})
                machine.run()
                self.ambiguity.record(machine)
                if not machine.globals.isdisjoint(globals_seen):
                    self.ambiguity.is_known_fresh = True
                    break
                globals_seen |= machine.globals
        except SourceError as error:  # Any other error is raised again when that dump is loaded.
            return isinstance(error, MissingMemoError)
        finally:
            reader.seek(position)
            self.context.reserved_bytes = reserved_bytes
        return False

    def _replay(self, start: int, failure: SourceError | None) -> object:
        """Load the dump at `start` after those before it, all with one memo.

        If no start works, this raises `failure`, or else the first error.
        """
        pickler_starts = list(dict.fromkeys([*self.pickler_starts, *self.recent_starts]))
        self.context.reserve(_REPLAY_COST_PER_BYTE * (start - pickler_starts[0]))
        for pickler_start in pickler_starts:
            self.context.reader.seek(pickler_start)
            machine = Machine(self.context, {})
            try:
                while self.context.reader.tell() < start:
                    machine.run()
                value = machine.run()
            except TruncatedError:
                raise
            except SourceError as error:
                failure = failure or error
                continue
            self.memo, self.globals_seen = machine.memo, machine.globals
            return value
        assert failure is not None
        raise SourceError(failure.problem, failure.fix, flag=failure.flag)

    def _load_with_shared_memo(self, start: int, memo: dict[int, object]) -> object:
        machine = Machine(self.context, memo)
        try:
            value = machine.run()
        except TruncatedError:
            raise
        except SourceError:
            pass
        else:
            if machine.globals.isdisjoint(self.globals_seen):
                self.globals_seen |= machine.globals
                return value
        self.memo = None  # Another Pickler may have written this dump.
        self.context.reader.seek(start)
        return self._load_with_fresh_memo(start)
