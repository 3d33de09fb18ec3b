"""Set up .venv if need be, then run the tests, the static checks or any longrein command.

python3 dev.py demo
python3 dev.py test [pytest's arguments]
python3 dev.py lint
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
LINT = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]


def install(extras: str) -> None:
    wanted = (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes()
    stamp = VENV / f"installed-{hashlib.sha256(wanted + extras.encode()).hexdigest()[:16]}"
    if stamp.exists():
        return
    print(f"Installing Longrein into {VENV}; this happens once.", flush=True)
    if not (BIN / "pip").exists():
        venv.create(VENV, with_pip=True)
    pip = [BIN / "python", "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"]
    run([*pip, "--editable", f".{extras}"], ROOT)
    run([BIN / "python", "-m", "compileall", "-q", "src"], ROOT)
    stamp.touch()


def run(command: list, folder=None) -> None:
    process = subprocess.Popen(command, cwd=folder)
    while process.returncode is None:
        try:
            process.wait()
        except KeyboardInterrupt:
            continue  # The command got it too, and is stopping cleanly.
    if process.returncode:
        sys.exit(process.returncode)


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):
        sys.exit("Longrein's trainer needs Python 3.11 or newer.")
    if not arguments:
        sys.exit(__doc__)
    install("[dev]" if arguments[0] in ("test", "lint") else "")
    os.environ["PATH"] = os.pathsep.join([str(BIN), os.environ.get("PATH", "")])
    if arguments[0] == "test":
        run([BIN / "pytest", "--numprocesses=2", "--dist=worksteal", *arguments[1:]], ROOT)
    elif arguments[0] == "lint":
        for tool, *options in LINT:
            run([BIN / tool, *options], ROOT)
    else:
        run([BIN / "longrein", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
