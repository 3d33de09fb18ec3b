import subprocess
import sys

import numpy as np
import pytest
from runs import ONE_AGENT, books_balance, column, play, results, serving, table

import longrein
from longrein.training import checkpoints

CARTPOLE = {"env": {"id": "CartPole-v1"}, "algorithm": {"batch_size": 256}}


def latest(run):
    return checkpoints.load(checkpoints.path_in(run / "trial_0"))


def test_resume_restores_everything_and_goes_on(run):
    longrein.train(CARTPOLE | {"stop": {"steps": 600}}, run, quiet=True)
    before = latest(run).policies["default_policy"]

    assert longrein.resume(run, quiet=True) == {}
    again = latest(run).policies["default_policy"]
    assert (again.version, again.random_state) == (before.version, before.random_state)
    assert again.waiting == before.waiting != []
    assert all(np.array_equal(again.state[key], before.state[key]) for key in before.state)

    last = longrein.resume(run, overrides={"stop.steps": 1200}, quiet=True)
    rows = results(run)
    assert [row["training_iteration"] for row in rows] == list(range(1, len(rows) + 1))
    assert all(books_balance(row) for row in rows)
    assert (last["timesteps_total"], last["steps_accepted"], last["steps_dropped"]) == (
        1200,
        1200,
        0,
    )
    assert len(set(column(run, "episodes", "episode_id"))) == len(table(run, "episodes"))
    assert latest(run).policies["default_policy"].version > before.version


def test_the_best_checkpoint_is_the_best_iterations(run, learner):
    with serving(run, ONE_AGENT | {"algorithm": {"batch_size": 20}}) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            for reward in [1] * 20 + [9] * 20 + [3] * 20:
                play(client, [reward])
    versions = [longrein.load_policy(run, checkpoint=name).version for name in ("best", "latest")]
    assert versions == [2, 3]


def test_train_runs_one_iteration(run, learner):
    with longrein.Trainer(CARTPOLE | {"stop": {"iterations": 3}}, run, quiet=True) as trainer:
        numbers = []
        while not trainer.finished:
            numbers.append(trainer.train()["training_iteration"])
            assert len(learner.batches) == len(numbers)
        with pytest.raises(longrein.TrainingFinished):
            trainer.train()
    assert numbers == [1, 2, 3]


def test_a_run_is_never_overwritten_or_shared(run, learner):
    with serving(run, ONE_AGENT):
        with pytest.raises(longrein.SettingsError, match="another trainer is using"):
            longrein.resume(run, quiet=True)
        assert (run / "address.txt").exists()
    with pytest.raises(longrein.SettingsError, match="already holds a run"):
        longrein.train(CARTPOLE, run, quiet=True)
    assert longrein.load_policy(run).act([0, 0]) in (0, 1)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'"format":"1"', b'"format":"9"'), "format 9"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_spoils_nothing(damage, message, run, learner):
    longrein.train(CARTPOLE | {"stop": {"steps": 300}}, run, quiet=True)
    path, logged = checkpoints.path_in(run / "trial_0"), results(run)
    path.write_bytes(damage(path.read_bytes()))
    for opener in (longrein.load_policy, longrein.resume):
        with pytest.raises(longrein.StorageError, match=f"latest.safetensors.*{message}"):
            opener(run)
    assert results(run) == logged
    assert longrein.load_policy(run, checkpoint="best").act([0, 0, 0, 0]) in (0, 1)


def test_a_script_that_never_closes_its_trainer_loses_nothing(run):
    code = f"import longrein; t = longrein.Trainer({CARTPOLE}, {str(run)!r}); t.train(); t.train()"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=150)
    assert latest(run).iteration == len(results(run)) >= 3
    assert sum(column(run, "episodes", "length")) == latest(run).timesteps


def test_resume_finds_code_in_a_script_without_running_its_training_again(run, tmp_path, learner):
    (script := tmp_path / "script.py").write_text(
        "import gymnasium, longrein\n"
        "def make(): return gymnasium.make('CartPole-v1')\n"
        "longrein.train({'env': {'id': make}, 'stop': {'steps': 10}}, 'elsewhere')\n"
    )
    longrein.train({"env": {"id": f"{script}:make"}, "stop": {"steps": 20}}, run, quiet=True)
    assert longrein.resume(run, overrides={"stop.steps": 30}, quiet=True)["timesteps_total"] == 30
