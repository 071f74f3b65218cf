"""Run benchmark suites: `python -m bench [--quick] [SUITE ...]`."""

import argparse
import importlib
import json
import platform
import tempfile
from dataclasses import asdict
from pathlib import Path

import psutil

from imagestore import _native

HERE = Path(__file__).parent


def suites() -> list[str]:
    """The modules here that have a `run` function."""
    return sorted(path.stem for path in HERE.glob("[a-z]*.py") if "\ndef run(" in path.read_text("utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Measure imagestore beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"some of {', '.join(suites())}; all by default")
    parser.add_argument("--quick", action="store_true", help="use little data: a check, not a measurement")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure; needs about 25 GB free")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="where the JSON and the chart go")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(suites()):
        parser.error(f"there is no suite {unknown.pop()!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    machine = {
        "system": platform.platform(),
        "python": platform.python_version(),
        "cores": psutil.cpu_count(),
        "memory": psutil.virtual_memory().total,
        "gather": _native.gather_name(),
    }
    for name in options.suites or suites():
        print(f"== {name}", flush=True)
        suite, results = importlib.import_module(f"bench.{name}"), []
        # The system's temporary folder may be in memory, which would measure no disk.
        with tempfile.TemporaryDirectory(dir=options.scratch or options.out) as folder:
            for result in suite.run(Path(folder).resolve(), options.quick):
                print(result, flush=True)
                results.append(result)
        rows = [asdict(result) | {"met": result.met} for result in results]
        report = {"machine": machine, "quick": options.quick, "results": rows}
        (options.out / f"{name}.json").write_text(json.dumps(report, indent=1, default=str), "utf-8")
        if hasattr(suite, "draw"):
            suite.draw(results, options.out / f"{name}.png")


if __name__ == "__main__":
    main()
