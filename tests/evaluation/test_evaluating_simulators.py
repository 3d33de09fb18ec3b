import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import runs

import longrein
from longrein import PolicyClient, SettingsError, SimulatorError, TrainingFinished
from longrein.loading import load_object
from longrein.training.evaluation import simulators

ENVS = Path(__file__).with_name("evaluated_envs.py")
Echo, play_one = load_object(f"{ENVS}:Echo"), load_object(f"{ENVS}:play_one")
LEARNING = {"algorithm": {"batch_size": 12, "minibatch_size": 12}}
SERVED = LEARNING | {
    "spaces": {"observation": Echo.observation_space, "action": Echo.action_space},
    "server": {"port": 0},
}
CASES = {"cases": [2, 5], "episodes": 3}
REWARD = "evaluation/episode_reward_mean"
pytestmark = pytest.mark.usefixtures("quick_learner")


def play_all(client):
    """Plays until the end, and returns the assignments of the episodes that it finished."""
    told = []
    with suppress(TrainingFinished), client:
        while True:
            told.append(play_one(client))
    return told


@pytest.fixture
def run(tmp_path):
    longrein.Trainer(SERVED, tmp_path, quiet=True).close()
    (tmp_path / "address.txt").unlink()
    return tmp_path


@contextmanager
def evaluating(run, **options):
    (run / "address.txt").unlink(missing_ok=True)
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(longrein.evaluate, run, **options)
        runs.until(lambda: (run / "address.txt").exists() or report.done())
        yield report, (run / "address.txt").read_text().strip()


@pytest.mark.parametrize("mode", ["remote", "local"])
def test_simulators_play_the_evaluations_of_a_training_run(tmp_path, mode):
    settings = SERVED | {"evaluation": CASES | {"every": 2}, "stop": {"iterations": 5}}
    with runs.serving(tmp_path, settings) as trainer, ThreadPoolExecutor(2) as pool:
        told = sum(
            pool.map(play_all, [PolicyClient(trainer.address, mode, None) for _ in range(2)]), []
        )
        trainer.thread.join(60)
    rows = [row for row in runs.results(tmp_path) if REWARD in row]
    assert [(row["training_iteration"], row[REWARD]) for row in rows] == [
        (n, 3.5) for n in (2, 4, 5)
    ]
    assert sorted(one.case for one in told if one.evaluation) == [2] * 9 + [5] * 9
    assert max(runs.column(tmp_path, "episodes", "length")) == 3
    # The stand-in update turns the actions' sign, so stale weights in a local client would show.
    actions = [row["evaluation/custom_metrics/actions_mean"] for row in rows]
    assert actions[0] == actions[1] == -actions[2] != 0
    assert len(list(tmp_path.glob("trial_0/evaluation/*/media/*/floor-t*.png"))) == 18


def test_training_episodes_do_not_wait_for_a_learner_that_is_evaluating(tmp_path):
    settings = SERVED | {"evaluation": {"every": 1, "episodes": 1}}
    with runs.serving(tmp_path, settings) as trainer, PolicyClient(trainer.address) as client:
        episode = client.start_episode()
        for _ in range(200):
            client.get_action(episode, [0] * 5)
        assert play_one(client).evaluation
        runs.until(lambda: runs.results(tmp_path))
    assert runs.results(tmp_path)[0][REWARD] == 3
    assert all(map(runs.books_balance, runs.results(tmp_path)))


def test_training_does_not_run_far_ahead_while_another_simulator_evaluates(tmp_path, monkeypatch):
    monkeypatch.setattr(simulators, "_STALL_SECONDS", 60)
    evaluation = {"every": 2, "episodes": 1, "cases": [3000]}
    settings = SERVED | {"evaluation": evaluation, "stop": {"steps": 10**6}}
    with ThreadPoolExecutor(2) as pool, runs.serving(tmp_path, settings) as trainer:
        for _ in range(2):
            pool.submit(play_all, PolicyClient(trainer.address))
        runs.until(lambda: len(runs.results(tmp_path)) >= 2)
    assert runs.results(tmp_path)[1][REWARD] == 3000
    assert runs.results(tmp_path)[-1]["timesteps_total"] < 500


def test_one_thread_may_play_both_kinds_of_episode_on_two_clients(tmp_path, monkeypatch):
    monkeypatch.setattr(simulators, "_STALL_SECONDS", 0.2)
    settings = SERVED | {"evaluation": {"every": 1, "episodes": 1}}
    with runs.serving(tmp_path, settings) as trainer:
        with PolicyClient(trainer.address) as one, PolicyClient(trainer.address) as other:
            training = one.start_episode()
            for _ in range(20):
                one.get_action(training, [0] * 5)
            while not other.assignment(evaluated := other.start_episode()).evaluation:
                other.end_episode(evaluated)
            for _ in range(600):
                one.get_action(training, [0] * 5), other.get_action(evaluated, [0] * 5)
            other.end_episode(evaluated)
            runs.until(lambda: runs.results(tmp_path))
    assert runs.results(tmp_path)[0]["evaluation/episode_len_mean"] == 600


def test_each_trial_of_a_population_is_evaluated(tmp_path):
    settings = SERVED | {"evaluation": CASES, "stop": {"steps": 30}, "population": {"size": 2}}
    with runs.serving(tmp_path, settings) as trainer:
        play_all(PolicyClient(trainer.address))
    for trial in range(2):
        assert runs.results(tmp_path, trial)[-1]["evaluation/custom_metrics/trial_mean"] == trial


@pytest.mark.parametrize("stays", [False, True])
def test_simulators_that_play_no_more_do_not_hang_the_run(tmp_path, capsys, stays):
    evaluation = {"every": 0, "wait_seconds": 0.3}
    settings = SERVED | {"evaluation": evaluation, "stop": {"episodes": 2}}
    with runs.serving(tmp_path, settings) as trainer, PolicyClient(trainer.address) as client:
        play_one(client), play_one(client)
        if not stays:
            client.close()
        runs.until(lambda: not trainer.thread.is_alive())
    assert REWARD not in runs.results(tmp_path)[-1]
    assert "was not evaluated: no simulator" in "".join(capsys.readouterr())


def test_a_training_episode_without_an_end_does_not_hang_the_run(tmp_path):
    settings = SERVED | {"evaluation": {"every": 1, "max_steps": 50}, "stop": {"iterations": 3}}
    with runs.serving(tmp_path, settings) as trainer, PolicyClient(trainer.address) as client:
        episode = client.start_episode()
        with pytest.raises(TrainingFinished):
            while True:
                client.get_action(episode, [0] * 5)
    assert len(runs.results(tmp_path)) == 3


@pytest.mark.parametrize("greedy", [True, False])
def test_a_finished_run_hands_out_exactly_its_episodes_to_any_number_of_simulators(run, greedy):
    reports = []
    for count in (1, 3):
        with evaluating(run, greedy=greedy, **CASES) as (report, address):
            with ThreadPoolExecutor(count) as pool:
                # One that comes after the end finds no server, so all connect before any plays.
                clients = [PolicyClient(address) for _ in range(count)]
                told = sum(pool.map(play_all, clients), [])
            reports.append(report.result())
        assert sum(one.evaluation for one in told) == 6 and (count > 1 or len(told) == 6)
    assert reports[0].episodes == reports[1].episodes
    for episode in reports[0].episodes:
        assert episode.length == episode.case == episode.media["floor"][0, 0, 0]
        assert episode.stats["seed"] == episode.seed % 1000


def test_an_abandoned_episode_is_dealt_again_and_hooks_see_the_case(run):
    class Watching(longrein.Callbacks):
        def on_episode_end(self, episode):
            episode.custom_metrics["case"] = episode.case

    with evaluating(run, callbacks=Watching, **CASES) as (report, address):
        with PolicyClient(address) as client:
            episode = client.start_episode()
            client.get_action(episode, [0] * 5), client.log_returns(episode, 100)
            lost = client.assignment(episode)
        assert lost in play_all(PolicyClient(address))
    found = [(e.reward, e.metrics["case"]) for e in report.result().episodes]
    assert found == [(2, 2)] * 3 + [(5, 5)] * 3


@pytest.mark.parametrize(
    ("options", "steps", "message"),
    [
        ({"max_steps": 20}, 21, "case 7, episode 0 .* not ended after 20 steps"),
        ({"step_timeout_seconds": 0.5}, 0, "case 7, episode 0 .* nothing has happened"),
    ],
)
def test_an_episode_without_an_end_is_named(run, options, steps, message):
    with (
        evaluating(run, cases=[7], **options) as (report, address),
        PolicyClient(address) as client,
    ):
        episode = client.start_episode()
        for _ in range(steps):
            client.get_action(episode, [0] * 5)
        with pytest.raises(SimulatorError, match=message):
            report.result()


def test_the_run_starts_its_own_simulators_and_names_a_case_that_kills_them(run):
    launched = {"simulator.command": ["python", str(ENVS), "5"], "server.abandon_after_seconds": 0}
    report = longrein.evaluate(run, [2, 4], 2, overrides=launched)
    assert [episode.reward for episode in report.episodes] == [2, 2, 4, 4]
    with pytest.raises(SimulatorError, match="case 5, episode 0 .* left part-way"):
        longrein.evaluate(run, [2, 5], 1, overrides=launched)


def test_an_external_env_is_evaluated_during_training_and_afterwards(tmp_path):
    settings = {"env": {"id": f"{ENVS}:OwnLoop"}, "evaluation": CASES, "stop": {"iterations": 1}}
    result = longrein.train(LEARNING | settings, tmp_path, quiet=True)
    summary = longrein.evaluate(tmp_path).summary()
    assert result[REWARD] == 3.5
    assert (
        result["evaluation/custom_metrics/actions_mean"] == summary["custom_metrics/actions_mean"]
    )


def test_ctrl_c_ends_a_wait_for_simulators(run):
    with runs.started(run, "evaluate", run) as (process, _):
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert "Waiting for simulators" in errors and "the evaluation was stopped" in errors


def test_what_needs_an_environment_is_refused_with_the_reason(run, tmp_path):
    with pytest.raises(SettingsError, match="collect needs an environment.*client.log_metric"):
        longrein.evaluate(run, collect=lambda env: 1)
    with pytest.raises(SettingsError, match="cases: a simulator's must be plain data"):
        longrein.evaluate(run, [threading.Lock()])
    with pytest.raises(SettingsError, match="setup needs an environment"):
        longrein.Trainer(SERVED | {"evaluation": {"setup": lambda env, case: 1}}, tmp_path / "new")
    assert len(longrein.evaluate(run, episodes=2, env=Echo, collect=lambda env: 1).episodes) == 2


def test_named_agents_are_reported_each(tmp_path):
    longrein.Trainer(runs.MANY_AGENTS | {"server": {"port": 0}}, tmp_path, quiet=True).close()
    with evaluating(tmp_path, cases=[{"pay": 2}], episodes=1) as (report, address):
        with PolicyClient(address, "local") as client:
            episode = client.start_episode(training_enabled=False)
            client.get_action(episode, {"a": runs.ZERO, "b": runs.ZERO})
            client.log_returns(episode, {"a": 1, "b": client.assignment(episode).case["pay"]})
            client.log_metric(episode, "load", 4, agent="b")
            client.end_episode(episode)
        summary = report.result().summary()
    assert report.result().episodes[0].agent_metrics == {"b": {"load": 4}}
    assert summary["case/pay=2/agent_reward_mean/b"] == 2
    assert summary["case/pay=2/custom_metrics/load/b_mean"] == summary["custom_metrics/load/b_mean"]
