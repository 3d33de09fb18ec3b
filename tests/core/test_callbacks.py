import threading

import numpy as np
import pytest
from paths import PATHS, WIRE_PATHS, connect, run_script
from runs import ONE_AGENT, ZERO, board, column, command, play, results, serving, table, until

import longrein
from longrein.training import batching

END = ("end_episode",)
CARTPOLE = {"env": {"id": "CartPole-v1", "count": 2}, "algorithm": {"batch_size": 64}}


@pytest.mark.parametrize("path", PATHS)
def test_hooks_see_each_step_once_with_its_reward_and_successor(path, run, learner):
    seen = []

    class Notes(longrein.Callbacks):
        def on_episode_start(self, *, episode, **kwargs):
            episode.user_data["steps"] = seen

        def on_episode_step(self, episode):
            (agent,) = episode.agents
            observation = episode.last_observation_for(agent).tolist()
            step = (
                agent,
                episode.last_reward_for(agent),
                observation,
                episode.last_info_for(agent),
            )
            episode.user_data["steps"].append((episode.length, episode.total_reward, *step))

        def on_episode_end(self, episode, trial):
            seen.append((episode.status, episode.agent_rewards, trial.index, episode.env is None))

    script = [
        ("get_action", {"X": [1, 1]}),
        ("log_returns", {"X": 1}, {"X": {"k": 1}}),
        ("get_action", {"O": [2, 2]}),
        ("get_action", {"X": [3, 3]}),
        ("log_returns", {"X": 2, "O": -1}),
        ("end_episode", {"X": [4, 4], "O": [5, 5]}),
    ]
    run_script(path, [script], run, callbacks=[Notes])
    assert sorted(step[2:] for step in seen[:3]) == [
        ("O", -1, [5, 5], {}),
        ("X", 1, [3, 3], {"k": 1}),
        ("X", 2, [4, 4], {}),
    ]
    assert (seen[0][:2], seen[2][:2]) == ((1, 1), (3, 2))
    assert seen[3:] == [("completed", {"X": 3, "O": -1}, 0, path != "in-process")]


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_metrics_from_the_simulator_a_callback_and_info_agree(path, run, learner):
    class Queue(longrein.Callbacks):
        def on_episode_step(self, episode):
            length = episode.last_info_for("a")["stats"]["queue"]
            episode.log_metric("logged", length, reduce="max")
            episode.hist_data.setdefault("spread", []).append(length)

        def on_episode_end(self, episode):
            episode.custom_metrics["assigned"] = np.float32(episode.custom_metrics["sent"])
            episode.custom_metrics["each"] = {"a": 5}
            episode.media["plan"] = np.zeros((4, 4, 3), np.uint8)

    def step(length):
        info = {"a": {"stats": {"queue": length}}}
        sent = ("log_metric", "sent", length, None, "max")
        return [("get_action", {"a": ZERO}), ("log_returns", {}, info), sent]

    script = [[*step(4), *step(7), ("log_media", "heat", [[0.5, 1]]), END], [*step(1), END]]
    run_script(path, script, run, {"metrics": {"from_info": {"stats.queue": "max"}}}, Queue())
    (result,) = results(run)
    for name in ("sent", "logged", "assigned", "stats.queue"):
        assert column(run, "episodes", f"custom_metrics/{name}") == [7, 1]
        assert [result[f"custom_metrics/{name}_{s}"] for s in ("mean", "min", "max")] == [4, 1, 7]
    assert (result["hist_stats/spread"], result["custom_metrics/each/a_mean"]) == ([4, 7, 1], 5)
    media = [path.name for path in (run / "trial_0" / "media").rglob("*.*")]
    assert sum("plan" in name for name in media) == 2
    assert any("heat" in name for name in media)


@pytest.mark.parametrize("workers", [0, 1])
def test_run_hooks_and_the_environment_within_reach(workers, run, learner):
    order = []

    class Everything(longrein.Callbacks):
        def on_run_start(self, trial):
            order.append(("start", trial.dir, trial.config.algorithm.batch_size))

        def on_episode_step(self, episode):
            assert np.allclose(episode.env.unwrapped.state, episode.last_observation_for())
            assert episode.env.get_wrapper_attr("gravity") == 9.8

        def on_train_result(self, result, trial):
            action = trial.policies["default_policy"].act([0, 0, 0, 0])
            result["mine"] = {"twice": 2 * trial.iteration, "legal": np.bool_(action in (0, 1))}

        def on_checkpoint(self, path):
            order.append(("checkpoint", path.exists()))

        def on_run_end(self):
            order.append("end")

    settings = CARTPOLE | {"stop": {"iterations": 2}, "checkpoint": {"every": 1}}
    longrein.train(settings, run, Everything, overrides={"env.workers": workers}, quiet=True)
    assert order == [("start", run / "trial_0", 64), *[("checkpoint", True)] * 3, "end"]
    assert column(run, "progress", "mine/twice") == [2, 4]
    assert [value for _, value in board(run)["mine/twice"]] == [2, 4]


def test_a_slow_hook_does_not_hold_up_actions(run, learner):
    free = threading.Event()

    class Slow(longrein.Callbacks):
        def on_episode_step(self):
            assert free.wait(60)

    with serving(run, ONE_AGENT, Slow) as trainer, connect("remote", trainer.address) as client:
        episode = client.start_episode()
        for _ in range(100):
            client.get_action(episode, ZERO)
        free.set()
        client.end_episode(episode)
    assert column(run, "episodes", "length") == [100]


@pytest.mark.parametrize(
    "hook, body, message",
    [
        ("on_episode_end", "1 / 0", "ZeroDivisionError"),
        ("on_episode_step", "1 / 0", "ZeroDivisionError"),
        ("on_train_result", "1 / 0", "ZeroDivisionError"),
        ("on_episode_end", "given['episode'].custom_metrics['q'] = 'x'", "metric 'q': expected a"),
    ],
)
def test_a_hook_that_raises_stops_the_run_with_a_checkpoint(hook, body, message, run, tmp_path):
    code = f"import longrein\nclass Bad(longrein.Callbacks):\n  def {hook}(self, **given): {body}"
    (tmp_path / "bad.py").write_text(code)
    (tmp_path / "run.toml").write_text('callbacks = ["bad.py:Bad"]\n[env]\nid = "CartPole-v1"')
    failed = command("train", tmp_path / "run.toml", "--out", run)
    assert (failed.returncode, message in failed.stderr) == (1, True)
    assert ('bad.py", line 3' in failed.stderr) == (body == "1 / 0")
    last = results(run)[-1]
    assert sum(column(run, "episodes", "length")) == last["timesteps_total"]
    assert longrein.load_policy(run).act([0] * 4) in (0, 1)


def test_a_hook_that_raises_for_a_remote_episode_loses_no_episode(run, learner):
    class Bad(longrein.Callbacks):
        def on_episode_end(self):
            raise KeyError("oops")

    with pytest.raises(KeyError, match="oops"), serving(run, ONE_AGENT, Bad) as trainer:
        with connect("remote", trainer.address) as client:
            play(client, [3])
        trainer.thread.join(60)
    assert column(run, "episodes", "reward") == [3]


@pytest.mark.parametrize(
    "hooks, message",
    [
        ({"on_episode_ended": lambda self: None}, "did you mean on_episode_end"),
        ({"on_episode_end": lambda self, worker: None}, "needs 'worker'.*only episode, trial"),
    ],
)
def test_a_hook_that_could_never_run_is_refused(hooks, message, run):
    with pytest.raises(longrein.SettingsError, match=message):
        longrein.Trainer(CARTPOLE, run, type("Mine", (longrein.Callbacks,), hooks))


def test_a_long_episode_shows_while_it_is_open(run, learner, monkeypatch):
    monkeypatch.setattr(batching, "_RUNNING_SECONDS", 0.05)
    with serving(run, ONE_AGENT) as trainer, connect("remote", trainer.address) as client:
        episode = client.start_episode()
        client.get_action(episode, ZERO)
        client.log_returns(episode, 3)
        client.log_metric(episode, "queue", 7)
        client.flush()

        def shown():
            return (run / "trial_0" / "running.csv").exists() and table(run, "running")

        (row,) = until(lambda: shown() and shown()[0].get("custom_metrics/queue") and shown())
    assert (float(row["reward"]), float(row["custom_metrics/queue"])) == (3, 7)
