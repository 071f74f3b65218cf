"""Paths that are typed in another case than the disk has them, as Windows and macOS allow."""

import json
from pathlib import Path

import numpy as np
import pytest

from imagestore import ImageStore
from imagestore._migrate.find import sources
from tests.migrate.helpers import A, Y, encode, succeeds, write


@pytest.fixture(autouse=True)
def on_a_disk_that_ignores_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    if not Path("DATA").exists():
        pytest.skip("needs Windows, or another disk that ignores letter case")


def write_images():
    for number, image in enumerate(A[:2]):
        write(Path(f"data/{number}.png"), encode(image))


def assert_taken_whole(*arguments, store="store"):
    for _ in range(2):
        succeeds("migrate", "data", store, *arguments, "--strict")
    succeeds("verify", store, "--against", "data", "--strict")


@pytest.mark.parametrize("typed", ["data/Labels.CSV", "*/Labels.CSV"])
def test_labels_among_the_sources(typed):
    write_images()
    write(Path("data/labels.csv"), b"file,label\n0.png,cat\n1.png,dog\n")
    assert_taken_whole("--labels", typed)


@pytest.mark.parametrize("typed", ["data/Boxes.JSON", "*/Boxes.JSON"])
def test_annotations_among_the_sources(typed):
    write_images()
    coco = {
        "images": [{"id": n, "file_name": f"{n}.png", "height": 10, "width": 12} for n in range(2)],
        "annotations": [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    write(Path("data/boxes.json"), json.dumps(coco).encode())
    assert_taken_whole("--annotations", typed)


def test_a_field_among_the_sources():
    np.save("data/photos.npy", A)
    np.save("data/masks.npy", A[..., 0])
    assert_taken_whole("--field", "mask=data/Masks.NPY")


def test_the_store_among_the_sources():
    write_images()
    succeeds("migrate", "data", "data/store")
    assert_taken_whole(store="data/Store")


def test_labels_beside_the_images():
    np.save("data/X.npy", A)
    np.save("data/Y.npy", Y)
    assert_taken_whole()


@pytest.mark.parametrize("is_recorded_as_typed", [False, True])
def test_a_source_is_taken_once_however_it_is_typed(is_recorded_as_typed, monkeypatch):
    np.save("data/photos.npy", A)
    with monkeypatch.context() as patch:
        if is_recorded_as_typed:  # Release 0.1 did so.
            patch.setattr(sources, "listed_path", lambda path, _: path)
        succeeds("migrate", "data/Photos.NPY", "store")
    succeeds("verify", "store", "--against", "data/Photos.NPY", "--strict")
    assert_taken_whole()
    with ImageStore.open("store") as store:
        assert len(store) == len(A)
