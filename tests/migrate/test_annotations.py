"""`migrate --annotations`: COCO, YOLO, VOC and a column of objects become the box column."""

import json
import os
import shlex
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import imagestore
from imagestore._base.errors import SourceError
from imagestore._migrate.annotations import table
from tests.migrate.helpers import column, encode, fails, succeeds, write
from tests.samples import SAMPLES, needs_samples

HEIGHT, WIDTH = 40, 80
NAMES = ["cat", "dog"]
# Each image has these objects: a class, and top, left, height and width.
OBJECTS = {"a": [(0, 10, 20, 20, 40), (1, 0, 0, 5, 10)], "b": [(1, 20, 50, 10, 20)], "c": []}
EXPECTED = [[(NAMES[number], *box) for number, *box in objects] for objects in OBJECTS.values()]
IMAGE = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
COMPLETE = "\nEverything was taken"


def add_images(folder, names=OBJECTS):
    for name in names:
        write(folder / f"{name}.png", encode(IMAGE))
    return folder


def coco(prefix="", objects=OBJECTS):
    images = [
        {"id": number + 7, "file_name": f"{prefix}{name}.png", "height": HEIGHT, "width": WIDTH}
        for number, name in enumerate(objects)
    ]
    annotations = [
        {"image_id": image["id"], "category_id": number + 1, "bbox": [left, top, width, height]}
        for image, found in zip(images, objects.values(), strict=True)
        for number, top, left, height, width in found
    ]
    categories = [{"id": number + 1, "name": name} for number, name in enumerate(NAMES)]
    return {"images": images, "annotations": annotations, "categories": categories}


def save_json(path, value):
    return write(path, json.dumps(value).encode())


def yolo_text(objects):
    return "".join(
        f"{number} {(left + width / 2) / WIDTH} {(top + height / 2) / HEIGHT} {width / WIDTH} {height / HEIGHT}\n"
        for number, top, left, height, width in objects
    )


def voc_text(name, objects, extra="", size=(HEIGHT, WIDTH)):
    parts = [
        f"<object><name>{NAMES[number]}</name>{extra}<bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{left + width}</xmax><ymax>{top + height}</ymax></bndbox></object>\n"
        for number, top, left, height, width in objects
    ]
    head = f"<filename>{name}.png</filename>\n<size><height>{size[0]}</height><width>{size[1]}</width></size>\n"
    return f"<annotation>\n{head}{''.join(parts)}</annotation>\n"


def make_coco(root):
    add_images(root / "images")
    return save_json(root / "boxes.json", coco())


def make_yolo(root):
    add_images(root / "images")
    for name, objects in OBJECTS.items():
        write(root / "labels" / f"{name}.txt", yolo_text(objects).encode())
    write(root / "data.yaml", b"path: .\nnames:\n  0: cat\n  1: dog\n")
    return root / "labels"


def make_voc(root):
    add_images(root / "JPEGImages")
    for name, objects in OBJECTS.items():
        write(root / "Annotations" / f"{name}.xml", voc_text(name, objects).encode())
    return root / "Annotations"


def objects_value(objects, order="xywh"):
    boxes = [
        [left, top, width, height] if order == "xywh" else [left, top, left + width, top + height]
        for _, top, left, height, width in objects
    ]
    return {"bbox": boxes, "category": [number for number, *_ in objects]}


def make_parquet(root, order="xywh", feature=None):
    rows = [
        {"image": {"bytes": encode(IMAGE), "path": f"{name}.png"}, "objects": objects_value(objects, order)}
        for name, objects in OBJECTS.items()
    ]
    feature = feature or {"feature": {"category": {"names": NAMES, "_type": "ClassLabel"}}, "_type": "Sequence"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"objects": feature}}})}
    root.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), root / "data.parquet")
    return "objects" if order != "xywh" else "objects:xywh"


FORMATS = pytest.mark.parametrize("make", [make_coco, make_yolo, make_voc, make_parquet])
FILE_FORMATS = pytest.mark.parametrize("make", [make_coco, make_yolo, make_voc])


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zarr"


def members(path, *names):
    """For each image, these members of each of its boxes."""
    with imagestore.ImageStore.open(path) as store:
        rows = column(store, "objects")

    def value(box, name):
        return round(box[name], 6) if isinstance(box[name], float) else box[name]

    return [row and [tuple(value(box, name) for name in names) for box in row] for row in rows]


def boxes(path):
    return members(path, "label", "top", "left", "height", "width")


@FORMATS
@pytest.mark.slow
def test_each_format_gives_the_same_boxes_and_is_taken_whole(root, path, make):
    given = make(root)
    output = succeeds("migrate", root, path, "--annotations", given, "--dry-run", "--strict")
    assert "3 objects in 2 images" in output
    assert not path.exists()
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", given)
    assert boxes(path) == EXPECTED
    assert COMPLETE in succeeds("verify", path, "--against", root, "--strict")


@FORMATS
@pytest.mark.parametrize(
    ("flags", "down", "across"),
    [(["--resize", "80x20"], 2, 0.25), (["--max-side", "40"], 0.5, 0.5), (["--min-side", "10"], 0.25, 0.25)],
)
@pytest.mark.slow
def test_boxes_follow_resizing(root, path, make, flags, down, across):
    succeeds("migrate", root, path, "--annotations", make(root), *flags)
    scaled = [[(label, y * down, x * across, h * down, w * across) for label, y, x, h, w in row] for row in EXPECTED]
    assert boxes(path) == scaled
    succeeds("verify", path, "--against", root)


@pytest.mark.slow
@pytest.mark.parametrize("make", [make_yolo, make_parquet])
def test_workers_give_the_same_boxes(root, path, tmp_path, make):
    given = make(root)
    succeeds("migrate", root, path, "--annotations", given, "--max-side", "40", "--workers", "2")
    succeeds("migrate", root, tmp_path / "serial.zarr", "--annotations", given, "--max-side", "40")
    assert boxes(path) == boxes(tmp_path / "serial.zarr") != EXPECTED


def test_python_takes_paths_masks_and_string_ids(root, path, migrate):
    labels = make_yolo(root)
    for name in OBJECTS:
        write(root / "masks" / f"{name}.png", encode(IMAGE[..., 0]))
    store = migrate(root, annotations=labels, fields={"mask": root / "masks"}, ids="keys")
    assert store.boxes("objects")["id"].to_pylist() == ["images/a.png", "images/a.png", "images/b.png"]
    assert boxes(path) == EXPECTED


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.slow
def test_a_later_run_adds_boxes_to_resized_images(root, path, suffix):
    labels = make_yolo(root)
    for file in sorted((root / "images").iterdir()) if suffix == "jpg" else ():
        write(file.with_suffix(".jpg"), encode(IMAGE, "JPEG"))
        file.unlink()
    succeeds("migrate", root / "images", path, "--max-side", "40")
    assert "3 objects" in succeeds("migrate", root / "images", path, "--annotations", labels, "--dry-run")
    succeeds("migrate", root / "images", path, "--annotations", labels)
    assert boxes(path)[1] == [("dog", 10, 25, 5, 10)]
    before = (path / "imagestore.json").read_bytes()
    assert "replaced" not in succeeds("migrate", root / "images", path, "--annotations", labels)
    assert (path / "imagestore.json").read_bytes() == before


def test_an_interrupted_run_resumes(root, path):
    given = make_coco(root)
    write(root / "images" / "c.png", b"\x89PNG\r\n\x1a\nbroken")
    assert "the same command resumes" in fails("migrate", root, path, "--annotations", given)
    add_images(root / "images", ["c"])
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", given)
    assert boxes(path) == EXPECTED


def test_images_in_an_archive_are_joined_by_their_members(root, path):
    given = save_json(root / "boxes.json", coco())
    with zipfile.ZipFile(root / "train2017.zip", "w") as archive:
        for name in OBJECTS:
            archive.writestr(f"train2017/{name}.png", encode(IMAGE))
    succeeds("migrate", root / "train2017.zip", path, "--annotations", given, "--max-side", "40")
    assert boxes(path)[1:] == [[("dog", 10, 25, 5, 10)], []]


@FILE_FORMATS
@pytest.mark.slow
def test_verify_follows_a_moved_folder_and_sees_changed_boxes(root, path, tmp_path, make):
    succeeds("migrate", root, path, "--annotations", make(root))
    moved = root.rename(tmp_path / "moved")
    assert COMPLETE in succeeds("verify", path, "--against", moved)
    with imagestore.ImageStore.open(path, "a") as store:
        changed = [column(store, "objects")[1][0] | {"left": 51.0}]
        store.update([1], {"objects": [changed]})
    assert "differs in the boxes of 1 image" in fails("verify", path, "--against", moved)


def test_verify_says_when_the_annotations_are_gone(root, path):
    given = make_coco(root)
    succeeds("migrate", root, path, "--annotations", given)
    assert COMPLETE in succeeds("verify", path, "--against", root / "images" / "a.png")
    given.unlink()
    assert "Not compared: the labels in" in succeeds("verify", path, "--against", root)


def test_coco_keeps_simple_attributes_and_reports_the_rest(root, path):
    add_images(root)
    document = coco() | {"info": {"year": 2020}, "licenses": [{"url": None}]}
    document["images"][0]["flickr_url"] = "x"
    document["categories"][0] |= {"supercategory": "animal", "skeleton": [[1, 2]]}
    first, second, third = document["annotations"]
    first |= {"id": 5, "area": 800, "iscrowd": 0, "keypoints": [1, 2, 2], "attributes": {"occluded": True}}
    second |= {"segmentation": {"size": [40, 80], "counts": "abc"}, "score": 0.5, "label": "own"}
    third |= {"bbox": [], "segmentation": [[50, 20, 70, 20, 60, 30]]}
    document["annotations"] += [{"image_id": 99, "bbox": [0, 0, 1, 1]}, {"image_id": 9, "caption": "no box"}]
    given = save_json(root / "boxes.json", document)
    outputs = [succeeds("migrate", root, path, "--annotations", given, "--max-side", "40")]
    outputs.append(succeeds("verify", path, "--against", root))
    assert boxes(path)[1:] == [[("dog", 10, 25, 5, 10)], []]
    names = ["original_id", "area", "iscrowd", "occluded", "supercategory", "score", "original_label", "category_id"]
    assert members(path, *names)[0] == [
        (5, 200, 0, True, "animal", None, None, 1),
        (None, None, None, None, None, 0.5, "own", 2),
    ]
    for output in outputs:
        for text in ("(info)", "(flickr_url)", "(skeleton)", "(keypoints)", "polygons", "such as 99", "without a box"):
            assert text in output


def test_members_may_appear_and_change_type_in_a_later_chunk(root, path, monkeypatch):
    monkeypatch.setattr(table, "_OBJECTS_PER_CHUNK", 1)
    add_images(root)
    document = coco()
    document["annotations"][1]["score"], document["annotations"][2]["score"] = 1, 0.5
    succeeds("migrate", root, path, "--annotations", save_json(root / "boxes.json", document))
    assert members(path, "score") == [[(None,), (1,)], [(0.5,)], []]


def test_a_contradicting_size_and_a_missing_image_are_reported(root, path):
    add_images(root, ["a", "b", "d"])
    document = coco()
    document["images"][0]["width"] = 160
    given = save_json(root / "boxes.json", document)
    output = fails("migrate", root, path, "--annotations", given, "--strict")
    assert "a.png is 40x80 pixels, and not 40x160" in output
    assert "c.png fits no migrated image" in output
    assert "nothing annotates 1 image, as in d.png" in output
    assert boxes(path) == [None, EXPECTED[1], []]
    assert "not 40x160" in fails("verify", path, "--against", root, "--strict")


@pytest.mark.parametrize("prefix", ["", "images/", ".\\images\\", "C:\\Users\\me\\set\\images\\", "../set/images/"])
def test_file_names_may_have_folders(root, path, prefix):
    add_images(root / "images")
    succeeds("migrate", root, path, "--annotations", save_json(root / "boxes.json", coco(prefix)))
    assert boxes(path) == EXPECTED


@pytest.mark.parametrize("place", ["annotations/instances_{}.json", "{}/_annotations.coco.json"])
def test_each_split_has_its_own_json_for_the_same_names(root, path, place):
    for split, objects in (("train", OBJECTS["a"]), ("val", OBJECTS["b"])):
        add_images(root / split, ["1"])
        save_json(root / place.format(split), coco(objects={"1": objects}))
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", root)
    assert boxes(path) == EXPECTED[:2]


def test_splits_that_only_the_files_names_give_are_kept(root, path):
    add_images(root / "images", "ab")
    for name, split in zip("ab", ("train", "val"), strict=True):
        save_json(root / f"{split}.json", coco(objects={name: OBJECTS[name]}))
    succeeds("migrate", root / "images", path, "--annotations", root / "train.json")
    succeeds("migrate", root / "images", path, "--annotations", root / "val.json")
    assert boxes(path) == EXPECTED[:2]
    with imagestore.ImageStore.open(path) as store:
        assert column(store, "split") == ["train", "val"]
    assert COMPLETE in succeeds("verify", path, "--against", root)


def test_two_files_for_one_image_are_refused_or_reported(root, path):
    given, other = make_coco(root), save_json(root / "other.json", coco(objects={"a": OBJECTS["b"]}))
    assert "both annotate" in fails("migrate", root, path, "--annotations", root / "*.json")
    succeeds("migrate", root / "images", path, "--annotations", given)
    assert "earlier boxes of 1 image" in fails("migrate", root / "images", path, "--annotations", other, "--strict")
    assert boxes(path) == [EXPECTED[1], *EXPECTED[1:]]
    assert "boxes.json: differs" in fails("verify", path, "--against", root)


@pytest.mark.parametrize("layout", ["{role}/{split}", "{split}/{role}", "{split}"])
def test_yolo_never_gives_an_image_another_splits_boxes(root, path, layout):
    for split in ("train", "val"):
        add_images(root / layout.format(role="images", split=split), ["1.rf.ab12", "2"])
    write(root / layout.format(role="labels", split="train") / "1.rf.ab12.txt", yolo_text(OBJECTS["a"]).encode())
    write(root / layout.format(role="labels", split="val") / "2.txt", yolo_text(OBJECTS["b"]).encode())
    given = write(root / "data.yaml", b"nc: 2\nnames: ['cat', 'dog']\n")
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", given)
    assert boxes(path) == [EXPECTED[0], [], [], EXPECTED[1]]


def test_yolo_labels_of_another_split_are_not_taken(root, path):
    add_images(root / "images" / "val", ["1"])
    write(root / "labels" / "train" / "1.txt", yolo_text(OBJECTS["a"]).encode())
    assert "fits no migrated image" in succeeds("migrate", root / "images", path, "--annotations", root / "labels")
    assert boxes(path) == [[]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/classes.txt", "no\r\n010\r\n\r\n"),
        ("obj.names", "no\n010"),
        ("data.yaml", "path: .\rnames:\r- no\r- 010\r"),
        ("data.yml", "names: [no, 010]"),
        ("data.yaml", "\ufeffnames:\r\n  1: 010\r\n  0: no\r\n"),
    ],
)
def test_class_names_are_found_and_stay_text(root, path, name, text):
    labels = make_yolo(root)
    (root / "data.yaml").unlink()
    write(root / name, text.encode())
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", labels)
    assert members(path, "label", "category_id") == [[("no", 0), ("010", 1)], [("010", 1)], []]


def test_numbered_labels_can_be_given_names_later(root, path, tmp_path):
    labels = make_yolo(root)
    names = (root / "data.yaml").rename(tmp_path / "elsewhere.yaml")
    assert "no class names were found" in succeeds("migrate", root, path, "--annotations", labels)
    assert members(path, "label")[1] == [(1,)]
    succeeds("migrate", root, path, "--annotations", labels, "--annotations", names)
    assert boxes(path) == EXPECTED
    succeeds("verify", path, "--against", root)


@pytest.mark.parametrize(
    ("line", "settings", "message"),
    [
        ("1 0.625 0.5 0.875 0.5 0.75 0.75", "", "polygons, of which only the bounds"),
        ("1 0.75 0.625 0.25 0.25 0.7 0.6 2 0.8 0.6 2", "kpt_shape: [2, 3]", "the objects' keypoints"),
        ("1 0.75 0.625 0.25 0.25 0.9", "", "taken to be a confidence"),
        ("1.0\t0.75  0.625 2.5e-1 .25 \n\n", "download: x", "the keys (download)"),
    ],
)
def test_yolo_lines_of_other_kinds(root, path, line, settings, message):
    labels = make_yolo(root)
    write(labels / "b.txt", line.encode())
    write(root / "data.yaml", f"names: [cat, dog]\n{settings}".encode())
    assert message in succeeds("migrate", root, path, "--annotations", labels)
    assert boxes(path) == EXPECTED


LAUGHS = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><annotation><filename>&b;</filename></annotation>'


@pytest.mark.parametrize(
    ("make", "name", "text", "message"),
    [
        (make_yolo, "b.txt", "\n1 60 25 20 10", "line 2 has 60, which is no fraction"),
        (make_yolo, "b.txt", "1 0,5 0,5 0,1 0,1", "line 1 is not numbers"),
        (make_yolo, "b.txt", "1 0.5 0.5", "neither a box nor a polygon"),
        (make_yolo, "b.txt", "1 0.5 0.5 nan 0.1", "has nan"),
        (make_yolo, "b.txt", "2 0.5 0.5 0.1 0.1", "has the class 2"),
        (make_voc, "b.xml", "<annotation><object>", "is not valid XML"),
        (make_voc, "b.xml", LAUGHS, "defines XML entities"),
        (make_voc, "b.xml", voc_text("b", OBJECTS["b"]).replace("50", "5,0"), "not four numbers"),
    ],
)
@pytest.mark.slow
def test_a_broken_file_stops_the_run_or_is_skipped(root, path, make, name, text, message):
    given = make(root)
    write(given / name, text.encode())
    output = fails("migrate", root, path, "--annotations", given)
    assert name in output
    assert message in output
    assert not path.exists()
    assert message in fails("migrate", root, path, "--annotations", given, "--skip-errors", "--strict")
    assert boxes(path) == [EXPECTED[0], None, []]
    assert message in fails("verify", path, "--against", root, "--strict")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [\n{"id": 1,}]}', "not valid JSON in line 2"),
        ('[{"image_id": 1, "bbox": [0, 0, 1, 1]}]', "is JSON, but not COCO's"),
        ('{"shapes": []}', 'no list of "images"'),
        ('{"images": [{"id": 1}]}', 'no "file_name"'),
        ('{"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]}', "two different"),
        ('{"images": [], "annotations": [3]}', "other than a list of JSON objects"),
    ],
)
def test_json_that_is_not_coco_is_refused_with_the_cause(root, path, text, message):
    assert message in fails("migrate", add_images(root), path, "--annotations", write(root / "x.json", text.encode()))


@FILE_FORMATS
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(root, path, make, encoding):
    given = make(root)
    for file in root.rglob("*"):
        if file.is_file() and file.suffix != ".png":
            file.write_bytes(file.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", given)
    assert boxes(path) == EXPECTED


def test_other_encodings_are_declared_or_named(root, path, tmp_path):
    given = make_voc(root)
    text = voc_text("b", OBJECTS["b"]).replace("dog", "狗")
    write(given / "b.xml", f'<?xml version="1.0" encoding="GBK"?>{text}'.encode("gbk"))
    write(given / "a.xml", voc_text("a", OBJECTS["a"]).replace("cat", "кот").encode("cp1251"))
    assert "--encoding" in fails("migrate", root, tmp_path / "x.zarr", "--annotations", given, "--strict")
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", given, "--encoding", "cp1251")
    assert members(path, "label") == [[("кот",), ("dog",)], [("狗",)], []]
    assert COMPLETE in succeeds("verify", path, "--against", root)


def test_voc_keeps_simple_elements_and_reports_the_rest(root, path):
    given = make_voc(root)
    extra = "<pose>Left</pose><difficult>1</difficult><truncated/><part><name>head</name></part>"
    text = voc_text("b", OBJECTS["b"], extra, size=(0, 0))
    write(given / "b.xml", text.replace("<annotation>", '<annotation verified="yes"><owner>me</owner>').encode())
    assert "the elements (@verified, owner, object/part)" in succeeds("migrate", root, path, "--annotations", given)
    assert members(path, "pose", "difficult") == [[(None, None)] * 2, [("Left", 1)], []]


def test_voc_files_with_other_names_are_joined_by_their_filename(root, path):
    given = make_voc(root)
    for file in sorted(given.iterdir()):
        file.rename(given / f"boxes_{file.name}")
    succeeds("migrate", root, path, "--annotations", given)
    assert boxes(path) == EXPECTED


@pytest.mark.parametrize("prefix", ["train_", "license_plate_"])
def test_yolo_files_may_be_named_like_lists_and_documents(root, path, prefix):
    for number, objects in enumerate(OBJECTS.values()):
        add_images(root / "images", [f"{prefix}{number}"])
        write(root / "labels" / f"{prefix}{number}.txt", yolo_text(objects).encode())
    write(root / "labels" / "train.txt", b"images/a.png\n")
    write(root / "labels" / "LICENSE.txt", b"Use it freely.")
    assert "labels/LICENSE.txt, labels/train.txt" in succeeds(
        "migrate", root / "images", path, "--annotations", root / "labels"
    )
    assert boxes(path) == list(OBJECTS.values())
    assert "holds the boxes of objects" in fails("migrate", root, root.parent / "unasked.zarr")


def test_coco_names_in_another_split_are_reported(root, path):
    given = save_json(root / "boxes.json", coco("val/"))
    output = fails("migrate", add_images(root / "train"), path, "--annotations", given, "--strict")
    assert "annotations for the folder 'val' went to images of the same names" in output


def test_a_name_that_coco_lists_twice_is_reported_as_such(root, path):
    document = coco()
    document["images"].append(document["images"][0] | {"id": 99})
    given = save_json(root / "boxes.json", document)
    output = fails("migrate", add_images(root / "images"), path, "--annotations", given, "--strict")
    assert "a.png is listed more than once" in output and "no migrated image" not in output


@pytest.mark.parametrize("orientation", range(5, 9))
def test_fractions_are_turned_with_their_image(migrate, orientation):
    as_saved, exif = IMAGE.copy(), Image.Exif()
    as_saved[20:30, 50:70] = 255
    exif[0x0112] = orientation
    objects = {"bbox": [[50 / WIDTH, 20 / HEIGHT, 20 / WIDTH, 10 / HEIGHT]]}
    sample = {"image": encode(as_saved, exif=exif), "height": HEIGHT, "width": WIDTH, "objects": objects}
    store = migrate([sample], annotations="objects:xywhn")
    ys, xs = np.nonzero(store[0][..., 0])
    assert column(store, "objects") == [[{"top": ys.min(), "left": xs.min(), "height": 20, "width": 10}]]


def test_other_files_in_the_folder_are_reported(root, path):
    given = make_yolo(root)
    write(given / "notes.csv", b"a,b\n")
    assert "notes.csv" in fails("migrate", root / "images", path, "--annotations", given, "--strict")


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.slow
def test_boxes_lie_on_the_object_under_each_exif_orientation(root, path, orientation):
    as_saved = IMAGE.copy()
    as_saved[20:30, 50:70] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    write(root / "b.png", encode(as_saved, exif=exif))
    with imagestore.migrate(root, path) as store:
        upright = store[0]
    ys, xs = np.nonzero(upright[..., 0])
    box = (ys.min(), xs.min(), np.ptp(ys) + 1, np.ptp(xs) + 1)
    given = write(root / "b.xml", voc_text("b", [(1, *box)], size=upright.shape[:2]).encode())
    output = succeeds("migrate", root, path, "--annotations", given)
    assert boxes(path) == [[("dog", *box)]]
    assert ("taken to be drawn on the upright image" in output) == (orientation < 5)
    if orientation >= 5:
        write(given, voc_text("b", OBJECTS["b"]).encode())
        assert "turned with their images" in succeeds("migrate", root, path, "--annotations", given)
        assert boxes(path) == [[("dog", *box)]]


@pytest.mark.parametrize("do_all_agree", [True, False])
def test_images_whose_sizes_tell_how_boxes_were_drawn_speak_for_the_others(root, path, do_all_agree):
    as_saved, exif = IMAGE.copy(), Image.Exif()
    as_saved[20:30, 50:70] = 255
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        write(root / f"{orientation}.png", encode(as_saved, exif=exif))
        size = (HEIGHT, WIDTH) if do_all_agree or orientation < 8 else (WIDTH, HEIGHT)
        write(root / "xml" / f"{orientation}.xml", voc_text(orientation, OBJECTS["b"], size=size).encode())
    output = succeeds("migrate", root, path, "--annotations", root / "xml")
    assert ("3 images with an EXIF orientation were taken to be drawn before it" in output) == do_all_agree
    with imagestore.ImageStore.open(path) as store:
        (batch,) = store.select(range(7)).batches(7, samples=store.select(range(7)).boxes("objects"))
    assert [patch.all() for patch in batch["image"]] == [True, *[do_all_agree] * 3, True, True, True]


def test_a_column_of_objects_that_stays_text_is_pointed_out(root, path, tmp_path):
    make_parquet(root)
    assert "a new store with --annotations objects" in succeeds("migrate", root, path)
    assert "a new store with --annot" not in succeeds("migrate", root, tmp_path / "new", "--annotations", "objects")


def test_without_a_yaml_polygons_may_be_keypoints(root, path):
    labels = make_yolo(root)
    write(labels / "b.txt", b"1 0.625 0.5 0.875 0.5 0.75 0.75 0.7 0.7")
    assert "kpt_shape" not in succeeds("migrate", root, path, "--annotations", labels, "--dry-run")
    (root / "data.yaml").unlink()
    assert "give a YAML with kpt_shape" in succeeds("migrate", root, path, "--annotations", labels)


def test_a_jpeg_header_gives_the_orientation_that_decoding_does(root, path, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(root / "b.jpg", encode(IMAGE, "JPEG", exif=exif))
    given = write(tmp_path / "b.xml", voc_text("b", OBJECTS["b"]).encode())
    succeeds("migrate", root, path, "--max-side", "40")
    succeeds("migrate", root, path, "--annotations", given)
    assert boxes(path) == [[("dog", 25, 5, 10, 5)]]
    succeeds("verify", path, "--against", root)


def test_the_order_of_a_columns_boxes_is_stated_or_asked_for(root, path, tmp_path):
    make_parquet(root)
    output = succeeds("migrate", root, tmp_path / "plain.zarr", "--annotations", "objects")
    assert "confirm that with --annotations objects:xywh" in output
    make_parquet(root, "xyxy", feature={"category": {"feature": {"names": NAMES}, "_type": "List"}})
    assert "objects:xyxy" in fails("migrate", root, path, "--annotations", "objects")
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", "objects:xyxy")
    assert boxes(path) == EXPECTED


@pytest.mark.parametrize(
    ("order", "bbox"),
    [
        ("yxyx", [20, 50, 30, 70]),
        ("cxcywh", [60, 25, 20, 10]),
        ("cxcywhn", [0.75, 0.625, 0.25, 0.25]),
        ("xyxyn", [0.625, 0.5, 0.875, 0.75]),
    ],
)
def test_python_objects_with_boxes_in_each_order(path, migrate, order, bbox):
    samples = [{"image": Image.fromarray(IMAGE), "things": [{"bbox": bbox, "label": "dog"}]}] * 2
    if order.endswith("n"):
        with pytest.raises(SourceError, match="fractions"):
            migrate(samples, "other.zarr", annotations="things")
    migrate(samples, annotations=f"things:{order}")
    assert boxes(path) == [EXPECTED[1]] * 2


@pytest.mark.parametrize("container", [iter, list])
@pytest.mark.parametrize("make_image", [Image.fromarray, np.array])
def test_python_objects_with_a_dict_of_lists(path, migrate, container, make_image):
    samples = [{"image": make_image(IMAGE), "objects": objects_value(objects)} for objects in OBJECTS.values()]
    migrate(container(samples), annotations="objects")
    assert boxes(path) == list(OBJECTS.values())


def test_a_metadata_file_may_hold_the_column(root, path):
    add_images(root)
    rows = [{"file_name": f"{name}.png", "objects": objects_value(objects)} for name, objects in OBJECTS.items()]
    write(root / "metadata.jsonl", "\n".join(map(json.dumps, rows)).encode())
    succeeds("migrate", root, path, "--annotations", "objects", "--dry-run")
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", "objects")
    assert boxes(path) == list(OBJECTS.values())
    assert COMPLETE in succeeds("verify", path, "--against", root)


@pytest.mark.slow
def test_a_data_set_that_hugging_face_wrote(root, path):
    datasets = pytest.importorskip("datasets")
    item = {"bbox": datasets.Sequence(datasets.Value("float32"), 4), "category": datasets.ClassLabel(names=NAMES)}
    features = datasets.Features({"image": datasets.Image(), "objects": datasets.Sequence(item)})
    values = {"image": [Image.fromarray(IMAGE)] * 3, "objects": [*map(objects_value, OBJECTS.values())]}
    root.mkdir()
    datasets.Dataset.from_dict(values, features).to_parquet(root / "train.parquet")
    assert COMPLETE in succeeds("migrate", root, path, "--annotations", "objects")
    assert boxes(path) == EXPECTED


def test_wrong_arguments_are_explained(root, path, tmp_path):
    make_parquet(root)
    assert "There is no file or folder 'x.json'" in fails("migrate", root, path, "--annotations", "x.json")
    assert "holds no annotations" in fails("migrate", root, path, "--annotations", root)
    assert "no such column" in fails("migrate", root, path, "--annotations", "lables")
    succeeds("migrate", root, tmp_path / "plain.zarr")
    assert "holds no boxes" in fails("migrate", root, tmp_path / "plain.zarr", "--annotations", "objects")


def follow_advice(output):
    (line,) = [line for line in output.splitlines() if "imagestore migrate" in line]
    words = shlex.split(line[line.index("imagestore migrate") :], posix=os.name != "nt")
    return succeeds(*(word.strip('"') for word in words[1:]))


@FILE_FORMATS
@pytest.mark.parametrize("mistake", ["unasked", "skipped", "labels", "masks"])
def test_the_advice_is_a_command_that_works(root, path, make, mistake):
    given = make(root)
    for name in OBJECTS if mistake == "masks" else ():
        write(root / "masks" / f"{name}.png", encode(IMAGE[..., 0]))
    if mistake == "skipped":
        output = succeeds("migrate", root, path, "--skip-errors")
    else:
        output = fails("migrate", root, path, *(["--labels", given] if mistake == "labels" else []))
    assert COMPLETE in follow_advice(output)
    assert boxes(path) == EXPECTED


@needs_samples
@pytest.mark.parametrize(
    ("name", "given", "masks", "count", "label"),
    [
        ("coco", "annotations.json", None, 12, "person"),
        ("voc", "Annotations", "SegmentationClass", 9, "person"),
        ("yolo", "labels", "masks", 54, "bowl"),
    ],
)
@pytest.mark.slow
def test_published_samples(migrate, name, given, masks, count, label):
    folder = SAMPLES / "annotated" / name
    store = migrate(folder, annotations=folder / given, fields=masks and {"mask": folder / masks})
    found = store.boxes("objects")
    assert (len(found), found["label"][0].as_py()) == (count, label)
