"""Fuzz the protocol's decoders, the service behind them and the settings reader.

Each input must get a result or a refusal, and a refused call must leave the ledger as it was.
The tests run one round of this. fuzz_rllib.py covers the pickle reader.

    python benchmarks/fuzz_inputs.py [--rounds 50] [--seed 1] [--only service]
"""

import argparse
import faulthandler
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from reliability.fuzzing import fuzz_decoders, fuzz_service, fuzz_settings

HANG_SECONDS = 300
TARGETS = {
    "decoders": lambda seed, folder: fuzz_decoders(20_000, seed),
    "service": lambda seed, folder: fuzz_service(4000, seed, folder / "run"),
    "settings": lambda seed, folder: fuzz_settings(1000, seed, folder),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=TARGETS)
    options, faults = parser.parse_args(), 0
    for name in [options.only] if options.only else TARGETS:
        outcomes = Counter()
        for seed in range(options.seed, options.seed + options.rounds):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    outcomes += TARGETS[name](seed, Path(folder))
            except Exception:
                faults += 1
                print(f"FAULT in {name}, seed {seed}:\n{traceback.format_exc(-2)}")
        print(f"{name}: {outcomes['accepted']:,} accepted, {outcomes['refused']:,} refused")
    sys.exit(f"{faults} faults" if faults else 0)


if __name__ == "__main__":
    main()
