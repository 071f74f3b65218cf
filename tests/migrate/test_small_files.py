"""The fast path for small files gives what the general path gives."""

import pickle

import numpy as np
import pytest

from imagestore import ImageStoreError
from imagestore._migrate.decode import tasks
from tests.migrate.helpers import assert_holds, npy, pixels, run, write

IMAGES = pixels(24, 9, 8, 3)


SAMPLES = {
    "array": lambda n, image: pickle.dumps(image),
    "npy": lambda n, image: npy(image),
    "planar pair": lambda n, image: pickle.dumps((n, image.transpose(2, 0, 1))),
    "record": lambda n, image: pickle.dumps({"key": f"k{n}", "img": image, "id": 99 - n, "z": np.ones(5) * n}),
    "a label changes type": lambda n, image: pickle.dumps([image, np.int8(n) if n < 12 else None]),
    "an odd one": lambda n, image: pickle.dumps(image if n != 15 else {"image": image, "extra": 1}),
}


@pytest.mark.parametrize("ids", ["count", "keys"])
@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_both_ways_agree(name, ids, migrate, tmp_path, monkeypatch):
    for number, image in enumerate(IMAGES):
        write(tmp_path / "in" / "val" / "cat" / f"{number}.bin", SAMPLES[name](number, image))
    results = []
    decode = tasks.decode_small_files
    monkeypatch.setattr(tasks, "decode_small_files", lambda *given: results.append(decode(*given)) or results[-1])
    quick = migrate(tmp_path / "in", "quick", ids=ids)
    assert len(results[0].batch) >= 12
    monkeypatch.setattr(tasks, "decode_small_files", lambda *_: None)
    plain = migrate(tmp_path / "in", "plain", ids=ids)
    assert_holds(quick, IMAGES)
    assert quick.index.to_pydict() == plain.index.to_pydict()
    (tmp_path / "in").rename(tmp_path / "moved")
    assert len(migrate(tmp_path / "moved", "quick")) == len(IMAGES)


def test_what_a_file_does_not_keep_is_named(tmp_path):
    time = pytest.importorskip("pandas").Timestamp("2020-01-01", tz="UTC")
    for number, image in enumerate(IMAGES):
        write(tmp_path / "in" / f"{number}.pkl", pickle.dumps({"image": image, "time": time}))
    assert "except time zones" in run("migrate", tmp_path / "in", tmp_path / "store")[1]


def test_a_bad_file_among_them_is_named(migrate, tmp_path):
    for number, image in enumerate(IMAGES):
        write(tmp_path / "in" / f"{number}.pkl", pickle.dumps(image)[: 100 if number == 10 else None])
    with pytest.raises(ImageStoreError, match=r"(?s)10.pkl.*truncated.*keeps its 10 images"):
        migrate(tmp_path / "in")
    assert_holds(migrate(tmp_path / "in", skip_errors=True), np.delete(IMAGES, 10, axis=0))
