"""Check that DQN, SAC, cloning and MARWIL learn on default settings.

python benchmarks/learning_replay.py [TASK ...] [--seeds 0 1]; scored as in learning.py.
"""

import tempfile
import threading
from functools import cache, partial
from pathlib import Path

import gymnasium
import numpy as np
from learning import check, main

import longrein


@cache
def teacher(seed):
    """A CartPole policy that was trained until it had lasted 20 whole episodes in a row."""
    settings = {"env": {"id": "CartPole-v1"}, "seed": seed, "stop": {"reward": 500}}
    with tempfile.TemporaryDirectory() as folder:
        longrein.train(settings, Path(folder, "run"), quiet=True)
        return longrein.load_policy(Path(folder, "run")).act


def record(controllers, out, seed):
    """An episode from each controller, as a simulator would log it."""
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=seed)
    spaces = {"observation": env.observation_space, "action": env.action_space}
    settings = {"record": True, "spaces": spaces, "server": {"port": 0}}
    with longrein.Trainer(settings, out, quiet=True) as trainer:
        serving = threading.Thread(target=trainer.run)
        serving.start()
        with longrein.PolicyClient(trainer.address) as client:
            for controller in controllers:
                episode, (observation, _) = client.start_episode(), env.reset()
                terminated = truncated = False
                while not (terminated or truncated):
                    client.log_action(episode, observation, action := controller(observation))
                    observation, reward, terminated, truncated, _ = env.step(action)
                    client.log_returns(episode, reward)
                client.end_episode(episode, observation, truncated=not terminated)
        trainer.stop()
        serving.join()


def train_offline(solved, poor, settings, out, overrides):
    """The poor controller pushes left four times in five, whatever it sees."""
    seed, recording = settings["seed"], out.with_name("recording")
    rng = np.random.default_rng(seed)
    controllers = [teacher(seed)] * solved + [lambda _: int(rng.random() < 0.2)] * poor
    record([controllers[at] for at in rng.permutation(len(controllers))], recording, seed)
    offline = {"seed": seed, "algorithm": settings["algorithm"], "offline": {"path": recording}}
    longrein.train(offline, out, overrides=overrides, quiet=True)


def imitation(name, solved, poor):
    train = partial(train_offline, solved, poor)
    return check("CartPole-v1", None, 475, train=train, algorithm={"name": name})


DQN, SAC = {"name": "dqn"}, {"name": "sac"}
CHECKS = {
    "dqn-cartpole": check("CartPole-v1", 50_000, 475, algorithm=DQN),
    "dqn-lunar-lander": check("LunarLander-v3", 300_000, 200, algorithm=DQN),
    "sac-pendulum": check("Pendulum-v1", 10_000, -170, algorithm=SAC),
    "sac-lunar-lander": check("LunarLanderContinuous-v3", 150_000, 200, algorithm=SAC),
    "bc": imitation("bc", solved=50, poor=0),
    "bc-mixed": imitation("bc", solved=5, poor=500),
    "marwil-mixed": imitation("marwil", solved=5, poor=500),
}

if __name__ == "__main__":
    main(CHECKS, seeds=range(3))
