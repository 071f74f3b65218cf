"""The two promises: old stores keep opening, and old programs keep working."""

import inspect
import json
import re
import shutil
from pathlib import Path

import click
import pyarrow as pa
import pytest

import imagestore
from imagestore import ImageStore
from imagestore._cli import commands
from imagestore._manifest import VERSION
from tests.golden import HERE, contents, write_stores
from tests.kinds import KINDS, assert_same, stock_images


@pytest.fixture(scope="module", params=range(1, VERSION + 1))
def golden(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    shutil.unpack_archive(HERE / f"format-{request.param}.tar.xz", folder, filter="data")
    return folder


def test_a_golden_store_opens_whole_and_takes_more(golden, tmp_path, kind):
    ids, images, masks, columns = contents(kind.variable, string_ids=kind.tile is not None)
    columns["name"][0] = "renamed"
    deleted = [values.pop(2) for values in (ids, images, masks, *columns.values())]
    with ImageStore.open(shutil.copytree(golden / kind.name, tmp_path / "store"), "a") as store:
        store.verify()
        assert store.index.to_pydict() == {"id": ids, **columns}
        assert_same(store.read(ids), images)
        assert_same(store.field("mask").read(ids), masks)
        store.append([deleted[1]], [deleted[0]], fields={"mask": [deleted[2]]})
        store.verify()
        assert_same(stock_images(tmp_path / "store", store), [*images, deleted[1]])


def test_a_golden_migration_resumes(golden, tmp_path, backend):
    images = contents(variable=True, string_ids=False)[1]
    shutil.copytree(golden / f"migrated-{backend}", tmp_path / "store")
    with imagestore.migrate(shutil.copytree(golden / "sources", tmp_path / "sources"), tmp_path / "store") as store:
        assert store.append(images[3:4]).tolist() == [4]
        store.verify()
        assert_same(stock_images(tmp_path / "store", store), [images[0], *images[:4]])


def outline(store):
    """All of a store's format that does not change from one writing to the next."""
    text = (store / "imagestore.json").read_text("utf-8")
    parts = [part for table in ("index", "sources") for part in json.loads(text)[table]["parts"]]
    schemas = [pa.ipc.open_file((store / "index" / part["name"]).read_bytes()).schema for part in parts]
    random, up_to_a_library = r'"[0-9a-f]{8}[^"]*"|crc":\d+', r'"(offset|end|size)":\d+|"schema":"[^"]*"'
    return re.sub(f"{random}|{up_to_a_library}", "...", text), schemas


def test_what_we_write_today_is_the_newest_golden_format(tmp_path):
    shutil.unpack_archive(HERE / f"format-{VERSION}.tar.xz", tmp_path / "golden", filter="data")
    write_stores(tmp_path / "today")
    names = sorted(path.parent.name for path in tmp_path.glob("today/*/imagestore.json"))
    assert len(names) == len(KINDS) + 2
    for name in names:
        assert outline(tmp_path / "today" / name) == outline(tmp_path / "golden" / name), name


def test_the_reader_in_the_format_page_reads_them(golden, kind):
    page, reader = (Path(__file__).parents[1] / "docs" / "format.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], reader)
    read = dict(reader["read_images"](golden / kind.name))
    with ImageStore.open(golden / kind.name) as store:
        assert list(read) == list(store)
        assert_same(list(read.values()), store.read(store.ids))


def signature(name, function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def python_surface(module):
    for name in module.__all__:
        value, name = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isfunction(value):
            yield signature(name, value)
            continue
        yield name
        ours = [vars(base) for base in value.__mro__[::-1] if base.__module__.startswith("imagestore")]
        for member, definition in sorted({key: item for each in ours for key, item in each.items()}.items()):
            if not member.startswith("_") or (member in PROTOCOLS and f"{name}.{member}" not in NOT_OFFERED):
                plain = isinstance(definition, classmethod) or inspect.isfunction(definition)
                yield signature(f"{name}.{member}", getattr(value, member)) if plain else f"{name}.{member}"


PROTOCOLS = {f"__{name}__" for name in ("init", "len", "iter", "getitem", "getitems", "contains", "enter", "next")}
NOT_OFFERED = {"imagestore.Feed.__init__", "imagestore.ImageStore.__init__"}  # `batches` and `open` make these


def command_surface():
    for name, command in sorted(commands.commands.items()):
        for parameter in command.params:
            choices = "|".join(parameter.type.choices) if isinstance(parameter.type, click.Choice) else ""
            spelling = "/".join(parameter.opts) if isinstance(parameter, click.Option) else parameter.name.upper()
            yield f"imagestore {name} {spelling} {choices}".strip()


def pinned(name):
    """Lines may be added to these files, and arguments with defaults to a line. Nothing else may change."""
    return (HERE / name).read_text("utf-8").splitlines()


def test_the_python_api_is_pinned():
    assert list(python_surface(imagestore)) == pinned("python.txt")


def test_the_torch_api_is_pinned():
    pytest.importorskip("torch")
    from imagestore import torch

    assert list(python_surface(torch)) == pinned("torch.txt")


def test_the_command_line_is_pinned():
    assert list(command_surface()) == pinned("commands.txt")
