"""The docs' snippets run, their settings are valid, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
from runs import ONE_AGENT, serving

import longrein
from longrein.cli import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packaging/*/*.md")])


def blocks(language):
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.S | re.M)
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(fence.findall(page.read_text()))
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """What the pages take for granted: a recorded CartPole run, and its export."""
    folder = tmp_path_factory.mktemp("docs")
    settings = {"env": {"id": "CartPole-v1"}, "record": True, "stop": {"steps": 300}}
    longrein.train(settings, folder / "RUN", quiet=True)
    shutil.copytree(folder / "RUN", folder / "runs" / "first")
    longrein.export(folder / "RUN", folder / "policy.onnx")
    return folder


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, trained, run, learner, monkeypatch):
    monkeypatch.chdir(trained)
    names = {"longrein": longrein, "warehouse": mock.Mock(late_orders=0), "__name__": "snippet"}
    if "client." not in code:
        exec(code, names)
        return
    declared = {} if re.search(r"PolicyClient\((?!timeout)", code) else ONE_AGENT
    with serving(run, declared | {"stop": {"episodes": 2}}) as trainer:
        monkeypatch.setenv("LONGREIN_ADDRESS", trainer.address)
        if declared:
            names["client"] = longrein.PolicyClient()
        exec(code.replace("http://127.0.0.1:9900", trainer.address), names)
    assert len(longrein.load_run(run).episodes) >= 1


@pytest.mark.parametrize("text", blocks("toml"))
def test_settings(text, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    assert longrein.load_config(tmp_path / "run.toml") != longrein.load_config()


@pytest.mark.parametrize("script", [b for b in blocks("sh") if "longrein " in b.values[0]])
def test_commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "longrein":
            app.parse_args(arguments, exit_on_error=False)
        assert all((ROOT / path).exists() for path in arguments if path.startswith("examples/"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
