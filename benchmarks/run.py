"""Run Longrein beside its peers. docs/performance.md gives the method and the results."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import table
from harness.jobs import Runner
from harness.measuring import Measurer
from harness.plan import GROUPS, ROWS
from harness.rows import Row

FORMAT = 1


def hardware() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    processor = model[1] if model else platform.machine()
    return f"{cores} cores of {processor}, {memory:.0f} GB, Python {platform.python_version()}"


def measure(rows: list[Row], repeats: int, path: Path) -> int:
    """Merge each row into the results as it finishes. Returns how many runs gave no result."""
    results = json.loads(path.read_text()) if path.exists() else {}
    if (results.get("format"), results.get("hardware")) != (FORMAT, hardware()):
        results = {"format": FORMAT, "hardware": hardware(), "versions": {}, "rows": {}}
    # Everything is installed first, so that no installation runs beside a measurement.
    for contender in {
        job.contender.folder: job.contender for r in rows for job in r.jobs()
    }.values():
        try:
            contender.install()
            results["versions"][contender.folder or "longrein"] = contender.versions()
        except subprocess.CalledProcessError:
            print(f"{contender.name} could not be installed", flush=True)
    with tempfile.TemporaryDirectory(prefix="lr") as scratch:
        measurer = Measurer(Runner(Path(scratch)), repeats)
        for row in rows:
            began = time.monotonic()
            samples = results["rows"][row.name] = measurer.samples(row)
            path.write_text(json.dumps(results, indent=1) + "\n")
            shown = " | ".join(filter(None, table.cells(row, samples)[1:-1]))
            print(f"{row.name} ({time.monotonic() - began:.0f} s): {shown}", flush=True)
    return measurer.failures


def main() -> None:
    listing = "\n".join(f"  {name}: {' '.join(r.name for r in GROUPS[name])}" for name in GROUPS)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"groups and their rows:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="ROW or GROUP", help="all, if none is named")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.json"))
    parser.add_argument("--table", action="store_true", help="write the results into docs/")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in GROUPS | ROWS]:
        parser.error(f"{unknown[0]} is no row or group; --help lists them")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    names, failures = options.names or ([] if options.table else list(GROUPS)), 0
    if rows := {row.name: row for name in names for row in GROUPS.get(name) or [ROWS[name]]}:
        failures = measure(list(rows.values()), options.repeats, options.results)
    if options.table:
        if not options.results.exists():
            parser.error(f"{options.results} does not exist: measure something first")
        table.render(json.loads(options.results.read_text()))
    sys.exit(f"{failures} runs gave no result" if failures else 0)


if __name__ == "__main__":
    main()
