"""Cloning and MARWIL, from recordings of tiny tasks."""

import itertools
import tracemalloc

import numpy as np
import pytest
from runs import books_balance, results

import longrein
from longrein.acting.roster import SOLE_POLICY, Layout, PolicySpaces, Role, sole_layout
from longrein.acting.step import Step
from longrein.errors import SettingsError, StorageError
from longrein.ledger.records import EpisodeRecord, LifeRecord
from longrein.reporting import recorder
from longrein.reporting.blocks import recording_files
from longrein.spaces import Box, Discrete
from longrein.training.lessons import Lessons

SIDES, BLANK = [[1.0, 0.0], [0.0, 1.0]], [0.0, 0.0]
LAYOUT = sole_layout(Box((2,)), Discrete(2))
HELD_OUT = f"learner/{SOLE_POLICY}/held_out_loss"


def record(folder, episodes, layout=LAYOUT):
    """An episode is a list of (observation, action, reward), or a dict of those by policy."""
    roles, lives = {p: Role(p, s) for p, s in layout.policies.items()}, itertools.count()
    with recorder.Recorder(folder, layout) as out:
        for serial, episode in enumerate(episodes):
            steps, records = [], []
            for policy, turns in (
                episode if layout.multi_agent else {SOLE_POLICY: episode}
            ).items():
                role, life = roles[policy], next(lives)
                seen = [role.observations.pack(turn[0], "obs") for turn in turns] + [None]
                for t, (_, action, reward) in enumerate(turns):
                    step = Step(policy, policy, seen[t], life=life, index=t, t=t, reward=reward)
                    step.action = role.actions.pack(action, "action")
                    step.next_obs, step.terminated = seen[t + 1], seen[t + 1] is None
                    steps.append(step)
                records.append(LifeRecord(policy, policy, life, len(turns), 0.0))
            out.add(
                EpisodeRecord(str(serial), serial, "completed", len(steps), 0.0, records), steps
            )
    return folder


def learn(path, out, name="bc", **overrides):
    algorithm = {"name": name, "batch_size": 256, "minibatch_size": 32, "lr": 5e-3}
    settings = {"offline": {"path": path}, "algorithm": algorithm, "model": {"hidden": [16]}}
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return longrein.train(settings, out, overrides=overrides, quiet=True)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Naming the side pays a step later, but the controller is right only one time in three."""
    rng = np.random.default_rng(0)
    tries = zip(rng.integers(2, size=600).tolist(), (rng.random(600) < 1 / 3).tolist())
    episodes = [
        [(SIDES[side], side if right else 1 - side, 0.0), (BLANK, 0, 100.0 * right)]
        for side, right in tries
    ]
    return record(tmp_path_factory.mktemp("mixed"), episodes)


@pytest.mark.parametrize(("name", "actions"), [("bc", [1, 0]), ("marwil", [0, 1])])
def test_cloning_copies_the_habit_and_marwil_what_paid(tmp_path, mixed, name, actions):
    result = learn(mixed, tmp_path / "run", name)
    assert list(map(longrein.load_policy(tmp_path / "run").act, SIDES)) == actions
    assert books_balance(result) and result["episodes_total"] == 0
    if name == "bc":
        entropy = np.log(3) - 2 / 3 * np.log(2)
        assert result[HELD_OUT] == pytest.approx(entropy / 2, abs=0.05)
        assert longrein.export(tmp_path / "run", tmp_path / "clone.onnx").exists()


def test_overfitting_shows_in_the_held_out_loss_and_is_not_handed_on(tmp_path):
    rng = np.random.default_rng(0)
    noise = [[(rng.normal(size=2), int(rng.integers(2)), 0.0)] for _ in range(40)]
    path, run = record(tmp_path / "noise", noise), tmp_path / "run"
    last = learn(path, run, offline__held_out=0.5, stop__iterations=60, algorithm__lr=0.02)
    assert last[f"learner/{SOLE_POLICY}/policy_loss"] < 0.4 and last[HELD_OUT] > 1
    policy = longrein.load_policy(run)
    agreement = [policy.act(obs, greedy=False) == policy.act(obs) for ((obs, *_),) in noise * 10]
    assert np.mean(agreement) < 0.75


def test_epochs_count_passes_across_a_resume(tmp_path, mixed):
    assert learn(mixed, tmp_path / "run", offline__epochs=1)["timesteps_total"] == 5 * 256
    resumed = longrein.resume(tmp_path / "run", overrides={"offline.epochs": 3}, quiet=True)
    assert (resumed["timesteps_total"], resumed["training_iteration"]) == (13 * 256, 13)


def test_pbt_ranks_by_the_held_out_loss(tmp_path, mixed):
    population = {"size": 2, "scheduler": "pbt", "interval_steps": 1024, "mode": "min"}
    population |= {"metric": HELD_OUT, "search": {"algorithm.lr": {"log_uniform": [1e-6, 1e-2]}}}
    learn(mixed, tmp_path / "run", population=population, stop__steps=4096)
    assert len((tmp_path / "run/lineage.jsonl").read_text().splitlines()) >= 2
    for row in results(tmp_path / "run", 0) + results(tmp_path / "run", 1):
        used = row[f"learner/{SOLE_POLICY}/lr"]
        assert used == pytest.approx(row["hyperparameters/algorithm.lr"])


def test_a_rare_policy_is_cloned_too_and_ppo_starts_from_both(tmp_path):
    spaces = {"often": Discrete(2), "seldom": Box((1,), 0, 10)}
    layout = Layout(True, {name: PolicySpaces(Box((2,)), space) for name, space in spaces.items()})
    episodes = [{"often": [(SIDES[n % 2], n % 2, 0.0)] * 5} for n in range(400)]
    for number, episode in enumerate(episodes[::15]):
        episode["seldom"] = [(SIDES[number % 2], [2.0 + 6 * (number % 2)], 0.0)]
    learn(record(tmp_path / "two", episodes, layout), tmp_path / "clone")
    policies = {name: {"observation": Box((2,)), "action": space} for name, space in spaces.items()}
    settings = {"policies": policies, "model": {"hidden": [16]}, "server": {"port": 0}}
    trainer = longrein.Trainer(settings | {"init_from": tmp_path / "clone"}, tmp_path / "ppo")
    with trainer, longrein.PolicyClient(trainer.address) as client:
        episode = client.start_episode()
        for side in (0, 1):
            seen = dict.fromkeys(spaces, SIDES[side])
            actions = [client.get_action(episode, seen) for _ in range(100)]
            assert np.mean([action["often"] == side for action in actions]) > 0.95
            turns = [action["seldom"][0] for action in actions]
            assert np.mean(turns) == pytest.approx(2 + 6 * side, abs=0.3)
            assert 0.4 < np.std(turns) < 1, "it still explores"


@pytest.mark.parametrize("memory", ["gru", "none"])
def test_a_controller_that_remembers_needs_a_clone_that_does(tmp_path, memory):
    sides = np.random.default_rng(0).integers(2, size=200).tolist()
    episodes = [[(SIDES[side], 0, 0.0), *[(BLANK, side, 0.0)] * 6] for side in sides]
    run, path = tmp_path / "run", record(tmp_path / "cue", episodes)
    result = learn(path, run, model__memory=memory, model__memory_size=8, stop__iterations=30)
    policy, recalled = longrein.load_policy(run), []
    for side in SIDES:
        policy.reset()
        recalled.append([policy.act(obs) for obs in [side, *[BLANK] * 6]][-1])
    assert (recalled == [0, 1]) == (result[HELD_OUT] < 0.05) == (memory == "gru")
    if memory == "gru":
        assert result[f"learner/{SOLE_POLICY}/policy_loss"] < 0.01, "also where a batch cuts a life"


@pytest.mark.parametrize("length", [1, 50, 4000])
def test_a_pass_has_each_step_once_well_mixed_in_bounded_memory(tmp_path, monkeypatch, length):
    monkeypatch.setattr(recorder, "GROUP_BYTES", 2**17)
    monkeypatch.setattr(recorder, "PART_BYTES", 2**21)
    layout, total = sole_layout(Box((256,)), Discrete(2)), 4000
    turns = [(np.full(256, number, np.float32), 0, float(number)) for number in range(total)]
    episodes = [turns[at : at + length] for at in range(0, total, length)]
    files = recording_files(record(tmp_path / "wide", episodes, layout))
    role = Role(SOLE_POLICY, layout.policies[SOLE_POLICY])
    tracemalloc.start()
    lessons = Lessons(files, role, 0.1, 256, 2**20, 0)
    stream = lessons.stream(np.random.default_rng(0), whole_lives=False)
    read = [step.reward for step in itertools.islice(stream, lessons.steps)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(lessons.held_out) == 256
    assert sorted(read + [step.reward for step in lessons.held_out]) == list(range(total))
    assert np.ptp(read[:400]) > total / 2 and peak < total * 2048 / 2


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"name": "ppo"}, "ppo has to try out its own actions"),
        ({"stop__reward": 1}, "would never be reached"),
        ({"population__size": 2}, "set population.metric"),
        ({"spaces": {"observation": Box((3,)), "action": Discrete(2)}}, "but the recording's is"),
        ({"policies": {"typo": {}}}, "not among the recording's"),
        ({"policies": {SOLE_POLICY: {"frozen": True}}}, "neither frozen nor scripted"),
        ({"offline__path": "nowhere"}, "does not exist"),
    ],
)
def test_what_cannot_work_offline_is_refused(tmp_path, mixed, overrides, reason):
    with pytest.raises((SettingsError, StorageError), match=reason):
        learn(mixed, tmp_path / "run", **overrides)


@pytest.mark.parametrize("turns", [[], [(BLANK, 0, 0.0)]])
def test_a_recording_with_too_few_steps_is_refused(tmp_path, turns):
    with pytest.raises(SettingsError, match="too few steps"):
        learn(record(tmp_path / "short", [turns]), tmp_path / "run")
