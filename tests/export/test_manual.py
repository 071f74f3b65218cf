"""The commands that the manual and `--help` show work as they are written."""

import re
import shlex
from pathlib import Path

import pytest

from imagestore._cli import commands
from tests.export.support import run
from tests.kinds import random_images

DOCS = Path(__file__).parents[2] / "docs"
TEXTS = {
    **{name: commands.commands[name].help for name in ("crop", "export", "info", "show")},
    **{name: (DOCS / name).read_text("utf-8") for name in ("command-line.md", "notebook.md")},
}


@pytest.mark.parametrize("name", TEXTS)
def test_the_examples_run(name, new_store):
    masks = random_images(200, (4, 4), "bool")
    new_store("photos.zarr").append(random_images(200, (50, 50)), columns={"label": 1}, fields={"mask": masks})
    lines = re.findall(r"^ *imagestore (.*)", TEXTS[name], re.MULTILINE)
    assert lines
    for line in lines:
        assert run(*shlex.split(line))
