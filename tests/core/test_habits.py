"""Ordinary ways to write environments, callbacks and settings."""

import decimal

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from runs import (
    BOX,
    MANY_AGENTS,
    ONE_AGENT,
    TWO,
    ZERO,
    column,
    play,
    results,
    serving,
    table,
    until,
)

import longrein
from longrein.spaces import as_space
from longrein.training import batching


class Walk(gymnasium.Env):
    """Ends after three steps, and only its last info has "won"."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, goal=(0, 3), pay=None, bonus=5):
        self.goal, self.pay, self.bonus = goal, pay or {1: 1}, bonus

    def reset(self, seed=None, options=None):
        self.t = 0
        return [0], {}

    def step(self, action):
        self.t += 1
        reward = ((0, self.t) == self.goal) * self.pay[1] + (self.bonus or 0)
        info = {"cost": 2, **({"won": 1} if self.t == 3 else {})}
        return [self.t], reward, self.t == 3, False, info


class Arena(pettingzoo.ParallelEnv):
    """Agent 1 dies at step 1 and is back at step 2. Time is up at step 4."""

    possible_agents = [0, 1]

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, [0, 1]
        return dict.fromkeys(self.agents, [0]), {}

    def step(self, actions):
        self.t += 1
        self.agents = {1: [0], 4: []}.get(self.t, [0, 1])
        died = {0: False, 1: self.t == 1}
        each = ([self.t], 1, self.t == 4, {"health": 3})
        seen, rewards, truncated, infos = ({0: value, 1: value} for value in each)
        return seen, rewards, died, truncated, infos


@pytest.mark.parametrize("stop", [{"iterations": 1}, {"episodes": 1}, {"steps": 7}])
def test_hooks_are_not_shown_what_the_stop_cut_off(stop, run, learner):
    class Stats(longrein.Callbacks):
        def on_episode_step(self, *, episode, **kwargs):
            episode.user_data.setdefault("costs", []).append(episode.last_info_for()["cost"])

        def on_episode_end(self, *, episode, **kwargs):
            episode.custom_metrics["cost"] = np.mean(episode.user_data["costs"])
            episode.custom_metrics["won"] = episode.last_info_for()["won"]

    settings = {"env": {"id": Walk, "count": 2}, "algorithm": {"batch_size": 8}, "stop": stop}
    last = longrein.train(settings, run, Stats, quiet=True)
    assert (last["custom_metrics/won_mean"], last["custom_metrics/cost_mean"]) == (1, 2)
    assert last["episodes_interrupted"]


def test_a_metric_may_be_unfinished_while_its_episode_is_open(run, learner, monkeypatch):
    class Nearest(longrein.Callbacks):
        def on_episode_start(self, episode):
            episode.custom_metrics["nearest"] = float("inf")

        def on_episode_end(self, episode):
            episode.custom_metrics["nearest"] = 4

    monkeypatch.setattr(batching, "_RUNNING_SECONDS", 0)
    with serving(run, ONE_AGENT, Nearest) as trainer, longrein.PolicyClient(trainer.address) as c:
        episode = c.start_episode()
        c.get_action(episode, ZERO)
        until(lambda: (run / "trial_0/running.csv").exists() and table(run, "running"), 10)
        c.end_episode(episode)
    assert column(run, "episodes", "custom_metrics/nearest") == [4]


def test_an_environments_arguments_arrive_as_given_and_again_on_resume(run, learner):
    kwargs = {"goal": (0, 2), "pay": {1: 10}, "bonus": None}
    settings = {"env": {"id": Walk, "count": 1, "kwargs": kwargs}, "stop": {"episodes": 1}}
    longrein.train(settings, run, quiet=True)
    assert column(run, "episodes", "reward") == [10]
    longrein.resume(run, overrides={"stop.episodes": 2}, quiet=True)
    longrein.resume(run, overrides={"stop.episodes": 3, "env.kwargs.goal": (0, 1)}, quiet=True)
    assert column(run, "episodes", "reward") == [10, 10, 10]


def test_an_argument_that_cannot_be_stored_is_needed_only_to_make_the_environment(run, learner):
    kwargs = {"goal": Discrete(2)}
    settings = {"env": {"id": Walk, "count": 1, "kwargs": kwargs}, "stop": {"episodes": 1}}
    longrein.train(settings, run, quiet=True)
    longrein.PolicyServer(run, overrides={"server.port": 0}).close()
    with pytest.raises(longrein.SettingsError, match="kwargs.goal was a Python object"):
        longrein.resume(run, quiet=True)


def test_workers_know_an_id_that_the_script_registered(run, learner, monkeypatch):
    entry_point = "gymnasium.envs.classic_control:CartPoleEnv"
    spec = gymnasium.envs.registration.EnvSpec("Brief-v0", entry_point, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    settings = {"env": {"id": spec.id, "count": 1, "workers": 1}, "stop": {"episodes": 1}}
    assert longrein.train(settings, run, quiet=True)["episode_len_mean"] == 2


def test_a_callback_can_change_an_environment_in_a_worker(run, learner):
    class Curriculum(longrein.Callbacks):
        def on_episode_start(self, episode):
            episode.env.unwrapped.bonus = 100

    env = {"id": f"{__file__}:Walk", "count": 1, "workers": 1}
    last = longrein.train({"env": env, "stop": {"episodes": 1}}, run, Curriculum, quiet=True)
    assert last["episode_reward_mean"] == 301


def test_an_agent_of_a_parallel_environment_comes_back(run, learner):
    settings = {"env": {"id": Arena, "count": 1}, "record": True, "stop": {"episodes": 1}}
    longrein.train(settings, run, quiet=True)
    lives = [(row["agent"], row["steps"], float(row["reward"])) for row in table(run, "agents")]
    assert lives == [("0", "4", 4), ("1", "1", 1), ("1", "2", 3)]


def test_a_team_that_runs_out_of_time_is_seen_whole_by_its_critic(run, learner):
    class Peaceful(Arena):
        def reset(self, seed=None, options=None):
            first = super().reset()
            self.t = 2
            return first

    algorithm = {"critic": "central", "batch_size": 4, "minibatch_size": 4}
    settings = {"env": {"id": Peaceful, "count": 1}, "algorithm": algorithm}
    longrein.train({**settings, "stop": {"episodes": 1}}, run, quiet=True)
    assert [step.next_state[0] for step in learner.steps] == [2] * 4


def test_a_simulators_rhythm_does_not_fall_in_step_with_the_trials(run, learner):
    settings = {**ONE_AGENT, "population": {"size": 2}}
    with serving(run, settings) as trainer, longrein.PolicyClient(trainer.address) as client:
        for number in range(40):
            play(client, [1, 1], training_enabled=number % 2 == 0)
    for trial in (0, 1):
        assert results(run, trial)[-1]["timesteps_total"] == 40
        assert 16 <= results(run, trial)[-1]["steps_untrained"] <= 24


def test_callbacks_named_by_a_relative_path_are_found_on_resume(run, learner, monkeypatch):
    monkeypatch.chdir(run.parent)
    (run.parent / "mine.py").write_text("class Mine:\n    def on_run_end(self): pass")
    settings = {"env": {"id": Walk, "count": 1}, "stop": {"episodes": 1}}
    longrein.train(settings, run, ["mine.py:Mine"], quiet=True)
    assert longrein.resume(run, overrides={"stop.episodes": 2}, quiet=True)["episodes_total"] == 2


def test_a_run_that_waits_for_its_spaces_finds_missing_code_at_once(run):
    with pytest.raises(longrein.SettingsError, match="there is no file"):
        longrein.Trainer({"server": {"port": 0}, "callbacks": ["typo.py:X"]}, run).close()


def test_stop_between_iterations_saves_the_latest_weights(run, learner):
    settings = {"env": {"id": Walk, "count": 1}, "algorithm": {"batch_size": 8}}
    with longrein.Trainer(settings, run, quiet=True) as trainer:
        for _ in range(5):
            trainer.train()
        trainer.stop()
        assert longrein.load_policy(run).version == len(learner.batches) >= 5


def test_iterations_go_on_when_another_policy_becomes_the_busiest(run, learner):
    policy = {"observation": BOX, "action": TWO}
    settings = {"policies": {"a": policy, "b": policy}, "algorithm": {"batch_size": 1}}
    with serving(run, settings) as trainer, longrein.PolicyClient(trainer.address) as client:
        for agent in "aaaabbbb":
            episode = client.start_episode()
            client.get_action(episode, {agent: ZERO})
            client.end_episode(episode)
    assert column(run, "progress", "timesteps_total") == [1, 2, 3, 4, 6, 7, 8]


def test_a_callback_that_fails_once_the_spaces_are_known_stops_the_run(run, learner):
    class Broken(longrein.Callbacks):
        def __init__(self):
            raise KeyError("no such depot")

    with pytest.raises(KeyError, match="no such depot"), serving(run, {}, Broken) as trainer:
        with pytest.raises(longrein.SettingsError, match="no such depot"):
            longrein.PolicyClient(trainer.address, observation_space=BOX, action_space=TWO)
        trainer.thread.join(60)


def test_a_reward_may_be_anything_that_converts_to_a_float(run, learner):
    env = {"id": Walk, "count": 1, "kwargs": {"bonus": decimal.Decimal(2)}}
    last = longrein.train({"env": env, "stop": {"episodes": 1}}, run, quiet=True)
    assert last["episode_reward_mean"] == 7


@pytest.mark.parametrize(
    "method, result",
    [("step", ([0], 1, True, {})), ("step", ([0], None, True, False, {})), ("reset", np.ones(2))],
)
def test_an_environment_that_returns_the_wrong_things_is_told_so(method, result, run, learner):
    wrong = type("Wrong", (Walk,), {method: lambda *arguments, **keywords: result})
    with pytest.raises(longrein.SimulatorError, match=f"{method}: expected .observation, "):
        longrein.train({"env": {"id": wrong}, "stop": {"episodes": 1}}, run, quiet=True)


def test_a_parallel_game_played_in_turns_asks_only_who_may_move(run):
    def game():
        return turn_based_aec_to_parallel(pettingzoo.make("aec", "classic/tictactoe-v3"))

    longrein.train({"env": {"id": game}, "stop": {"episodes": 30}}, run, quiet=True)
    games = [row for row in table(run, "episodes") if row["status"] == "completed"]
    assert all(5 <= int(row["length"]) <= 9 and float(row["reward"]) == 0 for row in games)
    assert {-1, 1} <= set(column(run, "agents", "reward")) <= {-1, 0, 1}


def test_a_gymnasium_sequence_may_say_how_long_it_gets():
    space = gymnasium.spaces.Sequence(Discrete(2))
    assert as_space(space).max_length == 64
    space.max_length = 200
    assert as_space(space).max_length == 200


def test_a_hook_that_only_rllib_has_is_refused(run):
    class Old(longrein.Callbacks):
        def on_postprocess_trajectory(self, **kwargs): ...

    with pytest.raises(longrein.SettingsError, match="on_postprocess_trajectory is RLlib's"):
        longrein.train({"env": {"id": Walk}}, run, Old)


def test_rllibs_common_info_is_no_agent(run):
    with serving(run, MANY_AGENTS) as trainer, longrein.PolicyClient(trainer.address) as client:
        with pytest.raises(longrein.CallRefused, match="'__common__' is not an agent"):
            client.log_returns(client.start_episode(), {}, {"__common__": {"rain": 1}})


@pytest.mark.parametrize(
    "settings, key, advice",
    [
        ({"env": {"id": Walk}}, "parameters.bonus", "would not reach the environment"),
        ({"policies": {"a": {"algorithm": {"lr": 1}}}}, "algorithm.lr", "policies.a.algorithm.lr"),
    ],
)
def test_a_search_that_would_change_nothing_is_refused(settings, key, advice, run):
    population = {"size": 2, "metric": "episode_len_mean", "search": {key: {"uniform": [1, 2]}}}
    with pytest.raises(longrein.SettingsError, match=advice):
        longrein.train(settings | {"population": population}, run)


def test_a_resumed_population_may_search_another_key(run):
    population = {"size": 2, "scheduler": "pbt", "interval_steps": 64, "resample_probability": 0}
    population |= {"workers": 1, "search": {"algorithm.lr": {"uniform": [1e-4, 1e-3]}}}
    small = {"batch_size": 64, "minibatch_size": 64, "epochs": 1}
    settings = {"env": {"id": Walk}, "algorithm": small, "population": population}
    longrein.train(settings | {"stop": {"steps": 128}}, run, quiet=True)
    more = {"stop.steps": 512, "population.search.algorithm.clip": {"choice": [0.1, 0.3]}}
    longrein.resume(run, overrides=more, quiet=True)
    assert longrein.load_run(run).lineage.to_pylist()[-1]["new/algorithm.clip"] in (0.1, 0.3)


def test_a_replay_keeps_the_runs_own_schedule(run):
    schedule = [{"timesteps": 5, "values": {"algorithm.lr": 0.5}}]
    settings = {"env": {"id": Walk}, "population": {"size": 2, "workers": 1}, "schedule": schedule}
    longrein.train(settings | {"stop": {"steps": 9}}, run, quiet=True)
    assert longrein.load_config(run / "replay.toml").schedule[0].values == {"algorithm.lr": 0.5}
