import csv
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import scipy.stats

import longrein
from longrein import SettingsError, SimulatorError
from longrein.loading import load_object
from longrein.training.evaluation.statistics import describe

ECHO = f"{Path(__file__).with_name('evaluated_envs.py')}:Echo"
KEEPING = {"setup": lambda env, case: setattr(env, "case", case), "collect": lambda env: env.stats}


def untrained(folder, **settings):
    longrein.Trainer({"env": {"id": ECHO}, **settings}, folder / "run", quiet=True).close()
    return folder / "run"


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def run(tmp_path_factory, quick_learner):
    return untrained(tmp_path_factory.mktemp("echo"))


@pytest.fixture(scope="module")
def here(run):
    with longrein.load_evaluator(run) as evaluator:
        yield evaluator


@pytest.fixture(scope="module")
def three(run):
    with longrein.load_evaluator(run, workers=3) as evaluator:
        yield evaluator


@pytest.fixture(params=["here", "three"])
def evaluator(request):
    return request.getfixturevalue(request.param)


def pids(evaluator):
    return set(evaluator.foreach_env(lambda env: os.getpid()))


def test_seven_episodes_on_three_workers_twice(three):
    before = pids(three)
    assert [len(three.run(episodes=7).episodes) for _ in range(2)] == [7, 7]
    assert pids(three) == before and len(before) == 3 and os.getpid() not in before
    assert not any(three.foreach_env(lambda env: "jax" in sys.modules))


def test_rounds_do_not_bleed(evaluator):
    first, second = evaluator.run([1, 2, 3], 2, **KEEPING), evaluator.run([4], 2, **KEEPING)
    assert [(e.case, e.stats["case"]) for e in first.episodes] == [
        (c, c) for c in (1, 1, 2, 2, 3, 3)
    ]
    assert [(e.case, e.stats["case"]) for e in second.episodes] == [(4, 4), (4, 4)]
    assert all(e.stats["moves"]["count"] == e.length for e in first.episodes)
    assert [key for key in second.summary() if key.endswith("/episode_len_mean")] == [
        "case/4/episode_len_mean"
    ]


@pytest.mark.parametrize("greedy", [True, False])
def test_the_report_is_the_same_for_any_number_of_workers(here, three, greedy):
    ours, theirs = (e.run(range(3), 70, greedy=greedy, **KEEPING) for e in (here, three))
    assert ours.episodes == theirs.episodes and ours.summary() == theirs.summary()
    for name in ("episodes.csv", "summary.csv", "report.json"):
        assert (ours.dir / name).read_bytes() == (theirs.dir / name).read_bytes()
    assert len({episode.seed for episode in ours.episodes}) == 210
    assert len({episode.reward for episode in ours.episodes}) == 210


def test_episodes_are_those_of_the_loaded_policy_and_short_ones_are_not_favoured(run, here):
    policy, env = longrein.load_policy(run), load_object(ECHO)()
    greedy, sampled = here.run(episodes=30), here.run(episodes=30, greedy=False)
    for episode in greedy.episodes:
        observation, rewards, over = env.reset(seed=episode.seed)[0], [], False
        while not over:
            observation, reward, over, _, _ = env.step(policy.act(observation))
            rewards.append(reward)
        assert (episode.length, episode.reward) == pytest.approx(
            (len(rewards), sum(rewards)), abs=1e-6
        )
    assert all(a.reward != b.reward for a, b in zip(greedy.episodes, sampled.episodes))
    assert here.run(episodes=30, seed=1).episodes != greedy.episodes


def test_an_environment_that_draws_from_global_generators_repeats_and_leaves_them_alone(run):
    random.seed(5), np.random.seed(5)
    expected = random.Random(5).random(), np.random.RandomState(5).random_sample()
    changes = {"evaluation.env.kwargs": {"global_random": True}}
    ours, theirs = (longrein.evaluate(run, None, 30, workers=n, overrides=changes) for n in (0, 2))
    assert ours.episodes == theirs.episodes
    assert (random.random(), np.random.random()) == expected


def test_a_dict_case_is_the_options_unless_reset_is_replaced(evaluator):
    report = evaluator.run([{"length": 2}, {"length": 5}], 2)
    assert [episode.length for episode in report.episodes] == [2, 2, 5, 5]
    assert report.summary()["case/length=5/episode_len_mean"] == 5
    report = evaluator.run(
        [3, 4], 1, reset=lambda env, case, seed: env.reset(seed=seed, options={"length": case})
    )
    assert [episode.length for episode in report.episodes] == [3, 4]


def test_what_foreach_env_changes_reaches_every_episode(run):
    with longrein.load_evaluator(run) as evaluator:
        assert len(evaluator.foreach_env(lambda env: setattr(env, "case", "set"))) == 8
        report = evaluator.run(episodes=40, collect=lambda env: env.stats["case"])
    assert {episode.stats for episode in report.episodes} == {"set"}


def test_the_files(here, tmp_path):
    cases = ["=1+1", "../é,\n", 1, "1"]
    report = here.run(cases, 6, out=tmp_path, **KEEPING)
    table = rows(tmp_path / "episodes.csv")
    assert [row["case"] for row in table[::6]] == ["'=1+1", "../é,\n", "1", "1 #2"]
    for row, episode in zip(table, report.episodes, strict=True):
        assert (float(row["reward"]), int(row["seed"])) == (episode.reward, episode.seed)
        assert int(row["stats/moves/count"]) == episode.length
        assert json.loads(row["stats/moves/left"]) == list(range(episode.length))[::-1]
    whole = json.loads((tmp_path / "report.json").read_text())
    assert [e["stats"] for e in whole["episodes"]] == [e.stats for e in report.episodes]
    found = {(row["case"], row["statistic"]): row for row in rows(tmp_path / "summary.csv")}
    rewards = [episode.reward for episode in report.episodes[12:18]]
    interval = scipy.stats.ttest_1samp(rewards, 0).confidence_interval(0.95)
    names = ("count", "mean", "std", "ci95_low", "ci95_high")
    assert [float(found["1", "episode_reward"][name]) for name in names] == pytest.approx(
        [6, np.mean(rewards), np.std(rewards, ddof=1), *interval]
    )
    assert found["", "stats/moves/count"]["count"] == "24"
    with pytest.raises(SettingsError, match="never overwritten"):
        here.run(out=tmp_path)


@pytest.mark.parametrize("count", [2, 3, 5, 30, 1000, 100_000])
def test_the_interval_is_students(count):
    values = np.random.default_rng(count).normal(size=count).tolist()
    found, expected = describe(values), scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (found["ci95_low"], found["ci95_high"]) == pytest.approx(tuple(expected), rel=1e-6)
    assert describe([4.0])["ci95_low"] is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"KeyError: 'no such shelf'\n  File .*, line \d+, in step"),
        ("nan", "reward: expected a finite number"),
        ("endless", "it has not ended after 500 steps"),
        ("hang", "nothing has happened for 1 s"),
    ],
)
def test_a_fault_names_its_case_and_the_evaluator_goes_on(evaluator, fault, message):
    cases = [{"length": 3}] * 9 + [{"fault": fault}] + [{"length": 4}] * 9
    with pytest.raises(SimulatorError, match=f"case {{'fault': '{fault}'}}, episode .*{message}"):
        evaluator.run(cases, 1, max_steps=500, step_timeout_seconds=1)
    assert [episode.length for episode in evaluator.run([{"length": 2}], 9).episodes] == [2] * 9


def test_a_case_that_kills_or_freezes_its_worker_is_named(run):
    with longrein.load_evaluator(run, workers=1) as evaluator:
        cases = [{"length": 3}] * 3 + [{"fault": "die"}] + [{"length": 4}] * 3
        with pytest.raises(SimulatorError, match="case {'fault': 'die'}.*exit status 7"):
            evaluator.run(cases, 1)
        with pytest.raises(SimulatorError, match="case {'fault': 'spin'}.*nothing has happened"):
            evaluator.run([{"fault": "spin"}], 1, step_timeout_seconds=0.1)


def test_a_worker_that_was_killed_is_replaced(here, three, tmp_path, capsys):
    os.kill(min(pids(three)), signal.SIGKILL)

    def die_once(env, case):
        if case == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)

    expected = here.run(range(8), 5).episodes
    assert three.run(range(8), 5, setup=die_once).episodes == expected
    assert "played again" in capsys.readouterr().err and len(pids(three)) == 3


class Counting(longrein.Callbacks):
    def on_episode_step(self, episode):
        episode.log_metric("steps", 1, reduce="sum")

    def on_episode_end(self, episode, trial):
        assert episode.evaluation and trial.policies["default_policy"].version == 0
        episode.custom_metrics["both"] = episode.case + episode.env.bonus
        episode.media["plan"] = np.full((3, 3, 3), episode.case, np.uint8)


@pytest.mark.parametrize("workers", [0, 1])
def test_callbacks_infos_and_media_work_as_in_training(run, workers):
    changes = {"metrics.from_info": {"left": "max"}, "evaluation.env.kwargs": {"bonus": 10}}
    hooks = f"{__file__}:Counting" if workers else Counting()
    report = longrein.evaluate(run, [1, 2], 2, workers=workers, callbacks=hooks, overrides=changes)
    for number, e in enumerate(report.episodes):
        assert (
            e.metrics == e.stats == {"steps": e.length, "left": e.length - 1, "both": 10 + e.case}
        )
        assert e.media["plan"][0, 0, 0] == e.case
        assert (report.dir / "media" / str(number) / f"plan-t{e.length}.png").is_file()
    assert report.summary()["custom_metrics/both_mean"] == 11.5


def test_an_id_that_the_script_registered_reaches_workers(run):
    gymnasium.register("EvaluatedEcho-v0", load_object(ECHO), max_episode_steps=2)
    report = longrein.evaluate(run, [{"length": 9}], 2, workers=1, env="EvaluatedEcho-v0")
    assert [episode.length for episode in report.episodes] == [2, 2]


@pytest.mark.parametrize("env", ["mpe/simple_speaker_listener_v4", "classic/tictactoe_v3"])
def test_pettingzoo_reports_each_agent(tmp_path, quick_learner, env):
    run = untrained(tmp_path, env={"id": f"pettingzoo:{env}", "count": 1})
    ours, theirs = (longrein.evaluate(run, None, 4, workers=n, greedy=False) for n in (0, 1))
    assert ours.episodes == theirs.episodes
    lives = rows(ours.dir / "agents.csv")
    assert [(life["agent"], float(life["reward"])) for life in lives] == [
        pair for episode in ours.episodes for pair in episode.agent_rewards.items()
    ]
    for agent in ours.episodes[0].agent_rewards:
        mean = np.mean([episode.agent_rewards[agent] for episode in ours.episodes])
        assert ours.summary()[f"agent_reward_mean/{agent}"] == pytest.approx(mean)
    assert len(lives) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "evaluation.episodes: expected `int` >= 1"),
        ({"cases": []}, "evaluation.cases: expected"),
        ({"cases": "abc"}, "expected a list of cases"),
        ({"setup": lambda env: None}, r"evaluation.setup: expected a function of \(env, case\)"),
        ({"collect": 3}, "evaluation.collect: expected a function"),
        ({"workers": -1}, "evaluation.workers"),
        ({"env": "CartPole-v1"}, "observation space is .* the evaluation environment's is"),
        ({"workers": 1, "cases": [threading.Lock()]}, "cannot be copied to a worker"),
    ],
)
def test_bad_arguments_are_refused(run, options, message):
    with pytest.raises(SettingsError, match=message):
        longrein.evaluate(run, **options)


def test_statistics_kept_in_objects_reach_the_files(here):
    def collect(env):
        kept = SimpleNamespace(wins=np.int64(2), gap=float("nan"), trail=np.zeros(20_000))
        kept.itself = kept
        return kept

    report = here.run(episodes=2, collect=collect)
    row = rows(report.dir / "episodes.csv")[0]
    assert (row["stats/wins"], row["stats/trail"]) == ("2", "(in report.json)")
    assert report.summary()["stats/wins_mean"] == 2 and "stats/gap_mean" not in report.summary()
    whole = json.loads((report.dir / "report.json").read_text())
    assert len(whole["episodes"][0]["stats"]["trail"]) == 20_000


class Attending(longrein.Callbacks):
    def on_episode_step(self, episode):
        episode.media["attention"] = episode.last_outputs_for()["attention"]


def test_memory_and_attention_are_each_episodes_own(tmp_path, quick_learner):
    env = {"id": ECHO.replace(":Echo", ":Crowded")}
    run = untrained(tmp_path, env=env, model={"memory": "gru", "hidden": [8]})
    hooks = f"{__file__}:Attending"
    ours, theirs = (longrein.evaluate(run, None, 20, workers=n, callbacks=hooks) for n in (0, 2))
    assert ours.episodes == theirs.episodes
    policy, env = longrein.load_policy(run), load_object(env["id"])()
    for episode, same in zip(ours.episodes, theirs.episodes):
        policy.reset()
        observation, total = env.reset(seed=episode.seed)[0], 0
        for _ in range(episode.length):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward
        assert episode.reward == pytest.approx(total, abs=1e-6)
        np.testing.assert_array_equal(episode.media["attention"], same.media["attention"])
        np.testing.assert_allclose(episode.media["attention"].sum(-1), 1, atol=1e-5)


def test_a_scripted_opponent_plays_in_workers(tmp_path, quick_learner):
    first_free = f"{ECHO.removesuffix(':Echo')}:first_free"
    policies = {"player_1": {"script": first_free}, "player_2": {"script": first_free}}
    run = untrained(tmp_path, env={"id": "pettingzoo:classic/tictactoe_v3"}, policies=policies)
    (episode,) = longrein.evaluate(run, episodes=1, workers=1).episodes
    assert (episode.length, episode.agent_rewards) == (7, {"player_1": 1, "player_2": -1})


def test_a_callback_that_cannot_be_made_again_is_left_out(tmp_path, quick_learner, capsys):
    class Local(longrein.Callbacks):
        pass

    run = untrained(tmp_path, callbacks=[Local])
    assert len(longrein.evaluate(run).episodes) == 10
    assert "Evaluating without" in capsys.readouterr().err
