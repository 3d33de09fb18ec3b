import os
import threading
from pathlib import Path

import pytest
import runs

import longrein
from longrein import SettingsError, SimulatorError
from longrein.training import checkpoints

ECHO = f"{Path(__file__).with_name('evaluated_envs.py')}:Echo"
SMALL = {"env": {"id": ECHO, "count": 2}, "algorithm": {"batch_size": 32, "minibatch_size": 32}}
REWARD = "evaluation/episode_reward_mean"
pytestmark = pytest.mark.usefixtures("quick_learner")


def train(run, evaluation, stop, callbacks=None, **more):
    settings = SMALL | {"evaluation": evaluation, "stop": stop} | more
    longrein.train(settings, run, callbacks, quiet=True)
    return runs.results(run)


@pytest.mark.parametrize("stop", [{"iterations": 5}, {"steps": 170}, {"episodes": 30}])
def test_every_nth_iteration_and_the_last(tmp_path, stop):
    rows = train(tmp_path, {"every": 3, "episodes": 4}, stop)
    due = sorted({*range(3, len(rows) + 1, 3), len(rows)})
    assert [row["training_iteration"] for row in rows if REWARD in row] == due
    folders = sorted(path.name for path in (tmp_path / "trial_0" / "evaluation").iterdir())
    assert folders == [f"iteration_{number:06}" for number in due]
    assert len(runs.board(tmp_path)[REWARD]) == len(due)
    again = longrein.evaluate(tmp_path).summary()
    assert runs.column(tmp_path, "progress", REWARD)[-1] == again["episode_reward_mean"]


def test_the_best_checkpoint_goes_by_evaluation_reward(tmp_path):
    scores = iter([1, 9, 2, 3])
    function = lambda trial, evaluator: {"episode_reward_mean": next(scores)}  # noqa: E731
    train(tmp_path, {"every": 1, "function": function}, {"iterations": 4})
    assert checkpoints.load(checkpoints.path_in(tmp_path / "trial_0", "best")).iteration == 2


def test_a_function_and_hooks_add_keys_in_order(tmp_path):
    heard = []

    class Listening(longrein.Callbacks):
        def on_evaluation_start(self, trial):
            heard.append(("start", trial.iteration))

        def on_evaluation_end(self, result):
            result["twice"] = 2 * result["nested"]["version"]

        def on_train_result(self, result):
            heard.append(("result", result.get("evaluation/twice")))

    def function(trial, evaluator):
        evaluator.run(episodes=1), evaluator.run(episodes=1)
        return {"nested": {"version": trial.policies["default_policy"].version}}

    rows = train(tmp_path, {"every": 2, "function": function}, {"iterations": 2}, Listening)
    assert heard == [("result", None), ("start", 2), ("result", 4)]
    assert rows[-1]["evaluation/nested/version"] == 2
    assert (tmp_path / "trial_0/evaluation/iteration_000002-2/summary.csv").is_file()


def test_a_crash_stops_the_run_with_its_row_and_a_checkpoint(tmp_path):
    with pytest.raises(SimulatorError, match="case {'fault': 'raise'}"):
        train(tmp_path, {"every": 2, "cases": [{"fault": "raise"}]}, {"iterations": 9})
    assert 2 <= checkpoints.load(checkpoints.path_in(tmp_path / "trial_0")).iteration < 9


def test_a_stop_ends_an_evaluation_under_way(tmp_path):
    begun = threading.Event()
    evaluation = {"every": 1, "cases": [{"fault": "endless"}], "max_steps": 10**12}

    class Telling(longrein.Callbacks):
        def on_evaluation_start(self):
            begun.set()

    with runs.serving(tmp_path, SMALL | {"evaluation": evaluation}, Telling):
        assert begun.wait(60)
    assert not any(REWARD in row for row in runs.results(tmp_path))


def test_trials_share_workers_but_not_environments(tmp_path):
    def function(trial, evaluator):
        index = trial.index
        before = evaluator.foreach_env(lambda env: env.case)
        evaluator.foreach_env(lambda env: setattr(env, "case", index))
        assert set(before) <= {None, index}
        return {"pid": evaluator.foreach_env(lambda env: os.getpid())[0], "score": index % 2}

    population = {"size": 3, "workers": 1, "metric": "evaluation/score", "min_episodes": 1}
    evaluation = {"every": 1, "workers": 1, "function": function}
    train(tmp_path, evaluation, {"iterations": 2}, population=population)
    pids = {row["evaluation/pid"] for n in range(3) for row in runs.results(tmp_path, n)}
    assert len(pids) == 1 and os.getpid() not in pids
    assert "trial_1" in longrein.evaluate(tmp_path, episodes=1).dir.parts


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"evaluation": {"function": "missing.py:f"}}, "there is no file"),
        ({"evaluation": {"function": lambda: 1}}, r"a function of \(trial, evaluator\)"),
        ({"evaluation": {"env": {"id": "CartPole-v1"}}}, "the evaluation environment's is"),
        ({"evaluation": {"episode": 3}}, "did you mean evaluation.episodes"),
        ({"population": {"size": 2, "metric": REWARD}}, r"add \[evaluation\]"),
    ],
)
def test_mistakes_show_before_training(tmp_path, more, message):
    with pytest.raises(SettingsError, match=message):
        longrein.Trainer(SMALL | more, tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()
