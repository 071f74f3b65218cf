import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "imagestore":
            yield from node.module.split(".")[1:2] or [name.name for name in node.names]


def test_imports_point_down_the_table_in_the_docs():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.MULTILINE)
    level = {name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    upward = set()
    for path in (ROOT / "imagestore").rglob("*.py"):
        module = path.relative_to(ROOT / "imagestore").parts[0].removesuffix(".py")
        if not module.startswith("__"):
            upward |= {(module, other) for other in imported_by(path) if level[other] < level[module]}
    assert upward == set()
