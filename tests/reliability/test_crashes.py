"""Failing, killing and cutting the power to a writer, at each of its file operations."""

import contextlib
import errno
import fnmatch
import itertools
import os
import shutil
import warnings

import pytest

from imagestore import ImageStoreError
from tests.reliability import scenarios, workers
from tests.reliability.disk import Disk, plant, tree_of, watching
from tests.reliability.scenarios import (
    OPTIONS,
    SCENARIOS,
    SEQUELS,
    check_next_write,
    checked_state,
    contents,
    handle_on,
)

CHANGES = ("create", "write", "resize", "rename", "remove", "make folder", "sync")
# These do nothing with HDF5 that another scenario does not.
ZARR_ONLY = ("rename", "drop", "prune of a field", "extend", "attrs and tag", "prune beside a tag", "untag")
CASES = [*itertools.product(SCENARIOS, ["zarr"]), *((name, "hdf5") for name in SCENARIOS if name not in ZARR_ONLY)]
CASES += [("append", "zstd"), ("rollback", "zstd"), ("append", "png"), ("append", "png-hdf5")]


class Trial:
    """A scenario that has run once undisturbed, and can be set up again and again."""

    def __init__(self, folder, name, kind):
        self.folder, self.scenario, self.options = folder, (SCENARIOS | SEQUELS)[name], OPTIONS[kind]
        self._numbers = itertools.count()
        top = plant({}, folder / "undisturbed")
        self.scenario.prepare(top / "store", self.options)
        self.start = tree_of(top)
        with handle_on(top / "store") as store, watching(top) as self.operations:
            self.scenario.act(top / "store", self.options, store)
        # This shows that the watcher sees every change to a store.
        assert Disk(self.start, self.operations).after_kill(len(self.operations)) == tree_of(top)

    @contextlib.contextmanager
    def store_in(self, tree, note):
        top = plant(tree, self.folder / str(next(self._numbers)))
        for source in top.glob("sources/*"):  # With other times, `migrate` would read them again.
            shutil.copystat(self.folder / "undisturbed" / "sources" / source.name, source)
        try:
            yield top / "store"
        except Exception as error:
            error.add_note(note)
            raise
        shutil.rmtree(top)

    def check(self, path, *, returned=False, then_write=True):
        """With no repair, the store is in a state that the scenario passes through: the last, if it returned."""
        states, state = self.scenario.states, checked_state(path, self.scenario)
        assert state in (states[-1:] if returned and self.scenario.confirms else states)
        if then_write:
            check_next_write(path, self.scenario, self.options, state)
        return state

    def power_cuts(self, operations):
        """Each different outcome: its files, whether the writer had returned, and when the power went."""
        disk, outcomes = Disk(self.start, operations), {}
        for moment in range(len(operations) + 1):
            returned = moment == len(operations)
            if returned or operations[moment].kind in CHANGES:
                when = "The power went " + ("after the return" if returned else f"before {operations[moment]}")
                for tree in disk.after_power_cuts(moment):
                    outcomes[frozenset(tree.items())] = tree, returned, when
        return list(outcomes.values())

    def check_power_cuts(self, cuts):
        written_to = set()
        for tree, returned, when in cuts:
            # The next write goes by the manifest and the files' names, so once is enough for each such pair.
            start = tree.get("store/imagestore.json"), frozenset(tree)
            with self.store_in(tree, when) as path:
                self.check(path, returned=returned, then_write=start not in written_to)
            written_to.add(start)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_failed_operation_is_a_clear_error_and_loses_nothing(tmp_path, name, kind, some):
    trial = Trial(tmp_path, name, kind)
    for moment, failing in some(enumerate(trial.operations), 3):
        calls, failure = itertools.count(), None

        def fail(operation, calls=calls, moment=moment):
            if next(calls) == moment:
                code = errno.ENOSPC if operation.kind in ("create", "write", "resize", "make folder") else errno.EIO
                raise OSError(code, os.strerror(code))

        with trial.store_in(trial.start, f"{failing} failed") as path:
            with handle_on(path) as store:
                with warnings.catch_warnings(), watching(path.parent, fail):
                    warnings.filterwarnings("ignore", "The commit is safe")
                    try:
                        trial.scenario.act(path, trial.options, store)
                    except ImageStoreError as error:
                        failure = str(error)
                shown = contents(store) if store is not None and name != "overwrite" else None
            assert next(calls) > moment
            assert failure is None or str(path.parent) in failure
            state = trial.check(path, returned=failure is None)
            if shown is not None:
                assert shown == state
                # An error means that nothing happened, unless it says otherwise.
                assert failure is None or state == trial.scenario.states[0] or "do not repeat" in failure


@pytest.mark.parametrize(("name", "kind"), [*CASES, *itertools.product(SEQUELS, ["zarr", "hdf5"])])
def test_a_power_cut_leaves_the_last_commit_or_the_next(tmp_path, name, kind, some):
    trial = Trial(tmp_path, name, kind)
    cuts = trial.power_cuts(trial.operations)
    worst_after_return = [cut for cut in cuts if cut[1]][:1]
    trial.check_power_cuts(worst_after_return + some(cuts, 3))


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_killed_writer_leaves_the_last_commit_or_the_next(tmp_path, name, kind, some):
    trial = Trial(tmp_path, name, kind)
    moments = [moment for moment, operation in enumerate(trial.operations) if operation.kind in CHANGES]
    middle = len(moments) * (1 + CASES.index((name, kind)) % 3) // 4
    for moment in some(moments[middle:] + moments[:middle], 1):
        with trial.store_in(trial.start, f"Killed before {trial.operations[moment]}") as path:
            writer = workers.PROCESSES.Process(
                target=workers.act_until_killed, args=(name, trial.options, path, moment)
            )
            writer.start()
            writer.join()
            assert writer.exitcode not in (0, 1), "it should have been killed"
            trial.check(path)


# Each sync that the writer makes, and a scenario that needs it.
SYNCS = [
    ("writer.create", ".", "create"),
    ("writer.commit", "store/imagestore.json.tmp", "append"),
    ("cleanup.keep_spare", "store/imagestore.json.spare.tmp", "append"),
    ("writer._make_durable", "store", "append"),
    ("writer._make_durable", "store", "empty write after a kill"),
    ("writer._clean_up_after_failure", "store", "rollback after a kill"),
    ("staging.create", "store", "first append"),
    ("staging._sync_and_close", "store/*/c.*", "append"),
    ("staging._sync_and_close", "store/index/*.arrow", "append"),
    ("staging._sync_and_close", "store/index/*.json", "delete"),
    ("staging.sync", "store/[im][ma]*", "append"),
    ("staging.sync", "store/guess", "add_field"),
    ("staging.sync", "store/index", "append"),
    ("staging.sync", "store", "prune of a field"),
    ("cleanup.write_metadata", "store/*zarr.json.tmp", "append"),
    ("cleanup.remove_metadata", "store*", "overwrite"),
    ("cleanup.remove_leftovers", "store", "append after a kill"),
    ("cleanup._hide_array", "store/guess", "drop and prune"),
    ("cleanup._release_claim", "store/mask", "overwrite"),
    ("cleanup._release_claim", "store/guess", "prune of a field"),
]


def _is_sync(operation, caller, name):
    return (operation.kind, operation.caller) == ("sync", caller) and fnmatch.fnmatchcase(operation.name, name)


@pytest.mark.parametrize(("caller", "name", "scenario"), SYNCS)
def test_the_power_cuts_catch_a_missing_sync(tmp_path, caller, name, scenario):
    trial = Trial(tmp_path, scenario, "zarr")
    without = [operation for operation in trial.operations if not _is_sync(operation, caller, name)]
    assert len(without) < len(trial.operations)
    harmless = {(frozenset(tree.items()), returned) for tree, returned, _ in trial.power_cuts(trial.operations)}
    cuts = [cut for cut in trial.power_cuts(without) if (frozenset(cut[0].items()), cut[1]) not in harmless]
    with pytest.raises((AssertionError, ImageStoreError, ValueError)) as caught:
        trial.check_power_cuts(cuts[::-1])
    assert caught.value.__notes__[-1].startswith("The power went")


def test_every_sync_is_shown_to_be_needed(tmp_path):
    for name in SCENARIOS | SEQUELS:
        if name != "change of backend":
            for operation in Trial(plant({}, tmp_path / name), name, "zarr").operations:
                assert operation.kind != "sync" or any(_is_sync(operation, *sync[:2]) for sync in SYNCS), str(operation)


def test_an_append_to_the_last_segment_takes_seven_syncs(new_store, path, options):
    store = new_store(**options)
    scenarios.add(store, [0])
    with watching(path) as operations:
        scenarios.add(store, [1])
    assert sum(operation.kind == "sync" for operation in operations) == 7
