import socket

import gymnasium
import pytest
from runs import BOX, ONE_AGENT, TWO, command

import longrein
from longrein.training.config_reading import algorithm_for, parse_override

CARTPOLE = {"env": {"id": "CartPole-v1"}}


def pbt(search, **more):
    return CARTPOLE | {"population": {"size": 2, "scheduler": "pbt", "search": search, **more}}


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"algoritm": {}}, "unknown setting algoritm; did you mean algorithm"),
        ({"algorithm": {"batchsize": 1}}, "did you mean algorithm.batch_size"),
        ({"lr": 0.1}, "did you mean algorithm.lr"),
        ({"server": {"max_lag": 1}}, "did you mean max_lag"),
        ({"algorithm": {"name": "a2c"}}, "algorithm.name: expected one of .*'ppo'.*got 'a2c'"),
        ({"algorithm": {"lr": -1}}, "algorithm.lr"),
        ({"algorithm": {"gamma": 1.5}}, "algorithm.gamma: expected `float` <= 1"),
        ({"stop": {"steps": "many"}}, "stop.steps: expected `int`, got `str`"),
        ({"stop": 5}, "stop: expected a table"),
        ({"spaces": {"observation": BOX}}, "spaces: .*missing required field `action`"),
        ({"spaces": {"observation": {"shape": [2]}, "action": TWO}}, "observation.type: expected"),
        ({"policies": {"p": {"algorithm": {"lrr": 1}}}}, "did you mean policies.p.algorithm.lr"),
        ({"policies": {"p": {"frozen": "maybe"}}}, "policies.p.frozen"),
        ({"policies": {"p": {"observation": BOX}}}, "both observation and action"),
        (ONE_AGENT | {"policies": {"p": {}}}, "keep one"),
        (ONE_AGENT | {"callbacks": ["missing.py:Stats"], "server": {"port": 0}}, "no file"),
        ({"env": {"id": "CartPol-v1"}}, "cannot make 'CartPol-v1'.*CartPole"),
        ({"env": {"id": "pettingzoo:mpe/simple_sprad_v4"}}, "Did you mean 'mpe/simple_spread-v4'"),
        ({"env": {"id": "json:loads_nothing"}}, "nothing named 'loads_nothing'"),
        ({"env": {"id": dict}}, "expected a Gymnasium or PettingZoo environment, got dict"),
        ({"server": {"port": 0}, "simulator": {"command": ["no-such-program"]}}, "cannot start"),
        (pbt({"algorithm.batch_size": {"integer": [8, 64]}}), "batch_size cannot change"),
        (pbt({"model.hidden": {"choice": [[8], [16]]}}), "model.hidden cannot change"),
        (pbt({"algorithm.lrr": {"uniform": [0, 1]}}), "did you mean algorithm.lr"),
        (pbt({"algorithm.gamma": {"uniform": [0.9, 1.1]}}), "algorithm.gamma"),
        (pbt({"algorithm.epochs": {"uniform": [1, 9]}}), "algorithm.epochs"),
        (pbt({"algorithm.lr": {"log_uniform": [0, 1]}}), "search.algorithm.lr: .*above 0"),
        (pbt({"parameters.bonus": {"uniform": [0, 1]}}), "population.metric must be named"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(settings, message, run):
    with pytest.raises(longrein.SettingsError, match=message):
        longrein.Trainer(settings, run, quiet=True)
    assert not run.exists()


def test_a_busy_port(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failed = command("train", "--out", run, "--set", f"server.port={port}")
    assert failed.returncode == 2
    assert failed.stderr.startswith(f"Error: port {port} is already in use")
    assert (len(failed.stderr.splitlines()), run.exists()) == (1, False)


def test_a_file_saved_on_windows_with_paths_relative_to_it(tmp_path):
    (folder := tmp_path / "my pröject").mkdir()
    text = 'callbacks = ["stats.py:Stats"]\n[stop]\nsteps = 1e5\n[simulator]\ncommand = ["sim"]\n'
    (folder / "run.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    config = longrein.load_config(folder / "run.toml")
    assert config.callbacks == [f"{folder / 'stats.py'}:Stats"]
    assert (config.stop.steps, config.simulator.cwd) == (100_000, str(folder))


def test_overrides_and_search_keys_with_or_without_quotes(tmp_path):
    (tmp_path / "run.toml").write_text(
        "[stop]\nsteps = 5\n[population.search]\nalgorithm.lr = { uniform = [0, 1] }"
    )
    texts = ["model.hidden=[8, 8]", "env.id=Taxi-v4", "stop.steps=none", "parameters.a.b=2"]
    config = longrein.load_config(tmp_path / "run.toml", dict(map(parse_override, texts)))
    assert (config.model.hidden, config.env.id, config.stop.steps) == ([8, 8], "Taxi-v4", None)
    assert (list(config.population.search), config.parameters) == (["algorithm.lr"], {"a.b": 2})


def test_a_config_takes_dicts_and_gymnasium_spaces_and_is_not_changed():
    spaces = {"observation": gymnasium.spaces.Box(0, 1, (3,)), "action": TWO}
    given = longrein.Config(spaces=spaces, algorithm={"lr": 0.5})
    config = longrein.load_config(given, {"algorithm.epochs": 3})
    assert (config.spaces.observation.shape, config.algorithm.lr) == ((3,), 0.5)
    assert given.algorithm == {"lr": 0.5}


def test_a_policy_overrides_the_algorithm():
    settings = {
        "algorithm": {"lr": 0.5, "epochs": 2},
        "policies": {"p": {"algorithm": {"lr": 0.1}}},
    }
    own = algorithm_for(longrein.load_config(settings), "p")
    assert (own.lr, own.epochs) == (0.1, 2)
