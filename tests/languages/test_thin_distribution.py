"""longrein-client holds all that PolicyClient imports. .ci/install-check installs and runs it."""

import ast
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import tomllib

import longrein

CLIENT = Path(__file__).parents[2] / "packaging" / "client"
PROJECT = tomllib.loads((CLIENT / "pyproject.toml").read_text())["project"]


def test_both_distributions_have_one_version():
    assert PROJECT["version"] == longrein.__version__


def test_the_client_imports_only_itself_and_what_it_declares(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CLIENT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        sources = {name: wheel.read(name) for name in wheel.namelist() if name.endswith(".py")}
    assert "longrein/client/policy_client.py" in sources
    del sources["longrein/__init__.py"]  # It names the trainer for type checkers only.

    imported = set()
    for source in sources.values():
        for node in ast.walk(ast.parse(source, feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    own = {re.sub(r"(/__init__)?\.py$", "", name).replace("/", ".") for name in sources}
    outside = {name.partition(".")[0] for name in imported - own} - sys.stdlib_module_names
    requirements = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["local"]
    assert outside == {re.match(r"\w+", requirement)[0] for requirement in requirements}
