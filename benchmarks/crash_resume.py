"""Kill a trainer with SIGKILL at random moments, and resume it, while two simulators play.

It fails unless every acknowledged episode is in episodes.csv and the recording exactly once, the
logs are whole, and each checkpoint loads and is learned on from. The tests do it three times.

    python benchmarks/crash_resume.py [--kills 100] [--seed 1]
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from reliability.crashing import crash_and_resume


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, help="keep the run in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = options.out or Path(folder, "run")
        for name, count in crash_and_resume(run, options.kills, options.seed).items():
            print(f"{name}: {count:,}")
    print("Nothing that was acknowledged is lost or repeated.")


if __name__ == "__main__":
    main()
