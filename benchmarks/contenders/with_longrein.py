"""Longrein, through its public interfaces and on its defaults, except for the work itself."""

import json
import subprocess
import sys
import time
from pathlib import Path

from work import (
    LR_RANGE,
    PBT_INTERVAL_BATCHES,
    RECENT_EPISODES,
    REPLAY_STEPS,
    Stopwatch,
    Work,
    main,
    report,
)

import longrein

HERE = Path(__file__).parent
RUN = Path("run")
TASK_FILES = dict.fromkeys(["Wide", "Nested", "Image", "Heavy", "Measured"], "tasks.py")
TASK_FILES["Crowd"] = "crowd.py"


def settings(work: Work) -> dict:
    algorithm = {"name": work.algorithm}
    model = {"hidden": list(work.hidden), "memory": "gru" if work.recurrent else "none"}
    if work.tuned:
        model = {}
    elif work.algorithm == "ppo":
        algorithm |= {"lr": work.lr, "batch_size": work.batch, "minibatch_size": work.minibatch}
        algorithm |= {"epochs": work.epochs}
    else:
        algorithm |= {
            "lr": work.lr,
            "minibatch_size": work.minibatch,
            "steps_per_update": work.batch,
            "steps_per_iteration": 16 * work.batch,
            "updates_per_step": work.updates / work.batch,
            "learning_starts": work.minibatch,
            "buffer_size": REPLAY_STEPS,
            # The peers have none of these.
            "n_steps": 1,
            "layer_norm": False,
            **({"double": False, "dueling": False} if work.algorithm == "dqn" else {}),
        }
    return {"seed": work.seed, "algorithm": algorithm, "model": model}


def in_process(work: Work) -> dict:
    file = TASK_FILES.get(work.task)
    env = {"id": f"{HERE / file}:{work.task}" if file else work.task, "count": work.envs}
    config = settings(work) | {"env": env}
    if work.extra == "record":
        from tasks import METRICS

        config |= {"record": True, "metrics": {"from_info": METRICS}}
    elif work.extra == "callbacks":
        config["callbacks"] = [Tilt]
    elif work.extra == "checkpoints":
        config["checkpoint"] = {"every": 1}
    return config


class Tilt:
    def on_episode_step(self, episode):
        tilt = abs(episode.last_observation_for()[2])
        episode.user_data["tilt"] = max(tilt, episode.user_data.get("tilt", 0.0))

    def on_episode_end(self, episode):
        episode.custom_metrics["tilt"] = episode.user_data.get("tilt", 0.0)


def train(work: Work) -> None:
    trainer, stopwatch = longrein.Trainer(in_process(work), RUN), Stopwatch(work)
    while True:
        result = trainer.train()
        enough = result["episodes_total"] >= RECENT_EPISODES
        steps = result["steps_trained" if work.task == "Crowd" else "timesteps_total"]
        stopwatch.lap(steps, result["episode_reward_recent"] if enough else None)


def solve(work: Work) -> None:
    """Leave a run that has reached the score, or has taken its steps."""
    stop = {"steps": work.steps} if work.score is None else {"reward": work.score}
    report(steps=longrein.train(in_process(work) | {"stop": stop}, RUN)["timesteps_total"])


def read(work: Work) -> None:
    read_episodes, steps = longrein.read_episodes, 0
    start = time.perf_counter()
    for episode in read_episodes(Path(work.prepared, RUN)):
        steps += min(map(len, (episode.obs, episode.actions, episode.rewards, episode.next_obs)))
    report(rate=steps / (time.perf_counter() - start))


def evaluate(work: Work) -> None:
    env = in_process(work)["env"]
    overrides = {"evaluation.env": env, "evaluation.seed": work.seed}
    run = Path(work.prepared, RUN)
    with longrein.load_evaluator(run, workers=work.workers, overrides=overrides) as evaluator:
        evaluator.run(episodes=2 * work.envs)
        start = time.perf_counter()
        steps = sum(episode.length for episode in evaluator.run(episodes=work.episodes).episodes)
        report(rate=steps / (time.perf_counter() - start))


def population(work: Work) -> None:
    trials = {
        "size": work.trials,
        "scheduler": "pbt",
        "interval_steps": PBT_INTERVAL_BATCHES * work.batch,
        "search": {"algorithm.lr": {"log_uniform": list(LR_RANGE)}},
    }
    longrein.train(in_process(work) | {"population": trials, "stop": {"steps": work.steps}}, RUN)
    report(seconds=work.age(), rate=work.trials * work.steps / work.age())


def play(work: Work) -> None:
    import msgspec
    from simulators import play_together, steps_to_score

    spaces = {"observation": {"type": "box", "shape": [4]}, "action": {"type": "discrete", "n": 2}}
    config = settings(work) | {"spaces": spaces, "server": {"port": 0}}
    Path("server.toml").write_bytes(msgspec.toml.encode(config))
    command = [sys.executable, "-m", "longrein", "train", "server.toml", "--out", RUN]
    server, address_file = subprocess.Popen(command), RUN / "address.txt"
    while not address_file.exists():
        if server.poll() is not None:
            raise SystemExit("the server did not start")
        time.sleep(0.01)
    address, client_class = address_file.read_text().strip(), longrein.PolicyClient

    def connect():
        if work.transport == "http":
            from plain_http import HttpClient

            return HttpClient(address)
        return client_class(address, work.transport)

    if work.score is not None:
        report(steps=steps_to_score(connect(), work))
    figures = play_together(connect, work)
    books = json.loads((RUN / "trial_0/result.json").read_text().split("\n")[-2])
    report(**figures, dropped_percent=100 * books["steps_dropped"] / books["steps_accepted"])


if __name__ == "__main__":
    main(train, solve, read, evaluate, population, play)
