"""The contenders, and a virtual environment for each peer, made when it is first needed."""

import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

BENCHMARKS = Path(__file__).resolve().parent.parent
PEERS = BENCHMARKS / ".peers"
TORCH = "torch==2.13.0"
_VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"


class Contender(NamedTuple):
    name: str
    script: str
    """In contenders/."""
    packages: tuple[str, ...] = ("longrein", "jax", "onnxruntime", "gymnasium")
    """Those whose versions the results give."""
    folder: str | None = None
    """Its virtual environment, under .peers/. None runs it in Longrein's."""
    requirements: tuple[str, ...] = ()
    starts_ray: bool = False
    lent_cache: bool = False
    """Longrein keeps compiled code on disk unasked, so others that use JAX are told to."""

    def python(self) -> Path:
        return PEERS / self.folder / "bin/python" if self.folder else Path(sys.executable)

    def is_installed(self) -> bool:
        if self.folder is None:
            return True
        listed = PEERS / self.folder / "requirements.txt"
        return listed.exists() and listed.read_text().split() == list(self.requirements)

    def install(self) -> None:
        if not self.is_installed():
            print(f"Installing {self.name} in {PEERS / self.folder}", flush=True)
            venv.create(PEERS / self.folder, with_pip=True, symlinks=True)
            subprocess.check_call([self.python(), "-m", "pip", "install", "-q", *self.requirements])
            (PEERS / self.folder / "requirements.txt").write_text("\n".join(self.requirements))

    def versions(self) -> dict[str, str]:
        printed = subprocess.check_output([self.python(), "-c", _VERSIONS, *self.packages])
        return dict(zip(self.packages, printed.decode().split()))


LONGREIN = Contender("Longrein", "with_longrein")
BARE_LOOP = Contender("bare JAX loop", "bare_loop", lent_cache=True)
BARE_ECHO = Contender("bare echo", "bare_echo")
BARE_PYTHON = Contender("`import numpy`", "start_up")
SB3 = Contender(
    "Stable-Baselines3",
    "with_baselines",
    ("stable-baselines3", "sb3-contrib", "torch"),
    "sb3",
    (TORCH, "stable-baselines3", "sb3-contrib", "pettingzoo", "tensorboard"),
)
SBX = Contender(
    "SBX",
    "with_baselines",
    ("sbx-rl", "jax"),
    "sbx",
    (TORCH, "sbx-rl", "pettingzoo", "tensorboard"),
    lent_cache=True,
)
RLLIB_SERVER = Contender(
    "RLlib 2.38",
    "with_rllib_server",
    ("ray", "torch"),
    "rllib-2.38",
    (TORCH, "ray[rllib]==2.38.0", "numpy==1.26.*", "gymnasium==0.28.1", "pyarrow==17.*"),
    starts_ray=True,
)
RLLIB = Contender(
    "RLlib",
    "with_rllib",
    ("ray", "torch"),
    "rllib",
    (TORCH, "ray[rllib,tune]", "pillow"),
    starts_ray=True,
)
