import json
import os
import signal
import threading
from collections import defaultdict

import numpy as np
import psutil
import pytest
from runs import ONE_AGENT, ZERO, board, books_balance, column, play, results, serving, table

import longrein
from longrein.training import learners
from longrein.training.population.scheduler import Range

LR = {"algorithm.lr": {"log_uniform": [1e-5, 1e-2]}}
CARTPOLE = {"env": {"id": "CartPole-v1", "count": 4}, "algorithm": {"batch_size": 256}}


def population(size, **more):
    return {"population": {"size": size, "min_episodes": 2, **more}}


def lineage(run):
    path = run / "lineage.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def summary(run):
    return json.loads((run / "run.json").read_text())


def simulate(address, episode_body, mode="remote"):
    with longrein.PolicyClient(address, mode) as client:
        try:
            while True:
                episode = client.start_episode()
                episode_body(client, episode, client.assignment(episode))
                client.end_episode(episode)
        except longrein.TrainingFinished:
            return


def scoring(metric, steps=4):
    def body(client, episode, assignment):
        for _ in range(steps):
            client.log_returns(episode, client.get_action(episode, ZERO))
        client.log_metric(episode, "quality", metric(assignment))

    return body


@pytest.mark.parametrize("mode", ["remote", "local"])
def test_which_trial_am_i(mode, run, learner):
    with serving(run, ONE_AGENT | population(3) | {"stop": {"episodes": 5}}) as trainer:
        simulate(trainer.address, scoring(lambda assignment: 10 * assignment.trial), mode)
    for trial in range(3):
        assert column(run, "episodes", "custom_metrics/quality", trial) == [10 * trial] * 5
        assert column(run, "progress", "custom_metrics/quality_mean", trial) == [10 * trial]
        assert board(run, trial)["custom_metrics/quality_mean"] == [(20, 10 * trial)]


def test_four_trials_learn_from_two_simulators_at_one_address(run):
    settings = {"algorithm": {"batch_size": 64, "lr": 0.003}, "stop": {"steps": 1001}}
    with serving(run, ONE_AGENT | population(4) | settings) as trainer:
        arguments = (trainer.address, scoring(lambda assignment: 0))
        threads = [threading.Thread(target=simulate, args=arguments) for _ in range(2)]
        for thread in threads:
            thread.start()
        while threads[0].is_alive():
            steps = [trial.timesteps for trial in trainer.status().trials]
            assert max(steps) - min(steps) < 300
            threads[0].join(0.05)
        threads[1].join()
    ids = [row["episode_id"] for trial in range(4) for row in table(run, "episodes", trial)]
    assert len(ids) == len(set(ids))
    for trial in range(4):
        assert results(run, trial)[-1]["timesteps_total"] == 1001
        assert results(run, trial)[-1]["episode_reward_recent"] > 3.2


def test_a_mutated_rate_is_really_used_and_the_donor_is_unchanged(run, monkeypatch):
    """Each update is compared with the same one at the old rate, by how far weights move."""
    make, updates = learners.make_algorithm, defaultdict(list)

    def make_measured(*arguments):
        algorithm, trial = make(*arguments), len(updates)
        update, steps_taken = algorithm.update, updates[trial]

        def measured(steps, settings, progress):
            state, before = algorithm.state(), algorithm.weights()
            changes = []
            for used in (type(settings)(**fixed, lr=0.001), settings):
                algorithm.restore(state)
                figures = update(steps, used, progress)
                changes.append(sum(np.abs(w - before[k]).sum() for k, w in trained(algorithm)))
            steps_taken.append((changes[1] / changes[0], before, algorithm.weights()))
            return figures

        algorithm.update = measured
        return algorithm

    def trained(algorithm):
        return [(k, w) for k, w in algorithm.weights().items() if "normaliser" not in k]

    monkeypatch.setattr(learners, "make_algorithm", make_measured)
    fixed = {"batch_size": 32, "minibatch_size": 32, "epochs": 1}
    options = {"metric": "custom_metrics/quality_mean", "interval_steps": 32, "factors": [1.2]}
    search = {"search": LR, "resample_probability": 0}
    settings = population(2, scheduler="pbt", **options, **search)
    monkeypatch.setattr(Range, "sample", lambda self, rng: 0.001)
    with serving(
        run, ONE_AGENT | settings | {"algorithm": fixed, "max_lag": 0, "stop": {"steps": 200}}
    ) as trainer:
        simulate(trainer.address, scoring(lambda assignment: -assignment.trial))

    first = lineage(run)[0]
    assert (first["trial"], first["donor"]) == (1, 0)
    assert (first["old"], first["new"]) == ({"algorithm.lr": 0.001}, {"algorithm.lr": 0.0012})
    assert [ratio for ratio, _, _ in updates[0]] == pytest.approx([1] * len(updates[0]))
    ratios = [ratio for ratio, _, _ in updates[1]]
    assert (ratios[0], ratios[-1]) == (pytest.approx(1), pytest.approx(1.2, rel=1e-3))
    logged = [rate for rate in column(run, "progress", "learner/default_policy/lr", 1) if rate]
    assert logged == pytest.approx([0.001 * ratio for ratio in ratios], rel=1e-3)
    copied = next(before for ratio, before, _ in updates[1] if ratio > 1.1)
    assert any(all((copied[k] == after[k]).all() for k in after) for _, _, after in updates[0])


def test_episodes_that_straddle_a_swap_neither_train_nor_score(run, learner):
    options = {"metric": "custom_metrics/quality_mean", "interval_steps": 16}
    search = {"search": {"parameters.bonus": {"uniform": [1, 2]}}}
    settings = population(2, scheduler="pbt", **options, **search)
    with serving(run, ONE_AGENT | settings | {"algorithm": {"batch_size": 16}}) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            held = [client.start_episode() for _ in range(2)]
            for episode in held:
                client.get_action(episode, [77, client.assignment(episode).trial])
            parameters = []
            while len(lineage(run)) < 3:
                episode = client.start_episode()
                assignment = client.assignment(episode)
                parameters += [assignment.parameters["bonus"]] * assignment.trial
                scoring(lambda assignment: -assignment.trial)(client, episode, assignment)
                client.end_episode(episode)
                for episode in held if lineage(run) else ():
                    client.log_metric(episode, "quality", 1000 * client.assignment(episode).trial)
                    client.end_episode(episode)
                held = [] if lineage(run) else held
    assert [(line["trial"], line["score"]) for line in lineage(run)[:3]] == [(1, -1)] * 3
    marked = [np.frombuffer(step.obs, np.float32).tolist() for step in learner.steps]
    assert ([77, 0] in marked, [77, 1] in marked) == (True, False)
    assert all(books_balance(row) for row in results(run, 1))
    first = lineage(run)[0]
    assert list(dict.fromkeys(parameters))[:2] == [
        first[key]["parameters.bonus"] for key in ("old", "new")
    ]


def test_trials_are_not_ranked_until_each_has_enough_episodes(run, learner):
    options = {"interval_steps": 8, "min_episodes": 3, "metric": "custom_metrics/quality_mean"}
    settings = population(2, scheduler="pbt", **options) | {"algorithm": {"batch_size": 8}}
    with serving(run, ONE_AGENT | settings | {"stop": {"steps": 200}}) as trainer:
        simulate(trainer.address, scoring(lambda assignment: assignment.trial, steps=20))
    swaps = [line["timesteps"] for line in lineage(run)]
    assert min(np.diff([0, *swaps])) >= 60
    assert len(swaps) >= 2


def test_pbt_in_process_repeats_whatever_the_workers_and_resumes_and_replays(tmp_path):
    def outcome(workers):
        run = tmp_path / str(workers)
        options = {"search": LR, "interval_steps": 512, "workers": workers}
        settings = CARTPOLE | population(3, scheduler="pbt", **options) | {"stop": {"steps": 2100}}
        last = longrein.train(settings, run, quiet=True)
        assert last["trial_index"] == summary(run)["best_trial"]
        copies = [line | {"time": 0} for line in lineage(run)]
        return copies, summary(run), [table(run, "episodes", trial) for trial in range(3)]

    first, run = outcome(1), tmp_path / "1"
    assert len(first[0]) >= 2
    assert outcome(2) == first

    longrein.resume(run, overrides={"stop.steps": 3200}, quiet=True)
    assert lineage(run)[-1]["timesteps"] > 2100
    trials, best = summary(run)["trials"], summary(run)["best_trial"]
    assert trials[best]["score"] == max(t["score"] for t in trials if t["score"] is not None)
    for index, trial in enumerate(trials):
        params = json.loads((run / f"trial_{index}" / "params.json").read_text())
        assert params["algorithm"]["lr"] == trial["values"]["algorithm.lr"]
    chosen, named = longrein.load_policy(run), longrein.load_policy(run, trial=best)
    assert all((chosen.weights[key] == named.weights[key]).all() for key in named.weights)

    assert longrein.load_config(run / "replay.toml").population.size == 1
    longrein.train(run / "replay.toml", tmp_path / "replay", quiet=True)
    schedule = trials[best]["schedule"]
    for row in results(tmp_path / "replay"):
        due = [c for c in schedule if c["timesteps"] < row["timesteps_total"]][-1]
        assert row.get("learner/default_policy/lr", due["values"]["algorithm.lr"]) == pytest.approx(
            due["values"]["algorithm.lr"]
        )


@pytest.mark.parametrize("scheduler", ["none", "pbt"])
def test_a_trial_that_diverges_is_replaced_or_failed_and_the_rest_go_on(
    scheduler, run, monkeypatch
):
    make, made = learners.make_algorithm, []

    def make_one_broken(*arguments):
        made.append(algorithm := make(*arguments))
        restore, broken = algorithm.restore, [len(made) == 2]
        algorithm.warm_up = lambda: None
        algorithm.update = lambda *given: {"discarded": float(broken[0])}
        algorithm.restore = lambda state: (restore(state), broken.insert(0, False))
        return algorithm

    monkeypatch.setattr(learners, "make_algorithm", make_one_broken)
    settings = population(3, scheduler=scheduler, interval_steps=2000, workers=1)
    longrein.train(CARTPOLE | settings | {"stop": {"steps": 3000}}, run, quiet=True)
    states = [trial["state"] for trial in summary(run)["trials"]]
    assert states == ["finished", "failed" if scheduler == "none" else "finished", "finished"]
    assert [line["trial"] for line in lineage(run)] == ([] if scheduler == "none" else [1])


def test_trials_of_a_killed_worker_go_on_from_their_checkpoints(run):
    settings = CARTPOLE | population(2, workers=2) | {"stop": {"steps": 20_000}}
    before = set(psutil.Process().children())
    with longrein.Trainer(settings, run, quiet=True) as trainer:
        trainer.train()
        os.kill((set(psutil.Process().children()) - before).pop().pid, signal.SIGKILL)
        trainer.run()
    for trial in range(2):
        rows = results(run, trial)
        assert [row["training_iteration"] for row in rows] == list(range(1, len(rows) + 1))
        assert rows[-1]["timesteps_total"] == 20_000


def test_a_metric_that_never_appears_is_named(run, learner):
    options = {"metric": "episode_reward_maen", "interval_steps": 256, "workers": 1}
    with pytest.raises(longrein.SettingsError, match="did you mean episode_reward_mean"):
        longrein.train(CARTPOLE | population(2, scheduler="pbt", **options), run, quiet=True)


def test_an_episode_whose_trial_has_stopped_is_played_out_unseen(run, learner):
    with serving(run, ONE_AGENT | population(2) | {"stop": {"steps": 5}}) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            play(client, [1] * 9)
            play(client, [1] * 2)
    rows = [row for trial in range(2) for row in table(run, "episodes", trial)]
    assert [(r["status"], float(r["reward"])) for r in rows] == [
        ("interrupted", 5),
        ("completed", 2),
    ]
