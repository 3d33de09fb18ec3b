"""Random multi-agent play gives the same totals everywhere as a naive model of the rules."""

import random
from collections import Counter

import pytest
from paths import WIRE_PATHS, connect
from runs import MANY_AGENTS, board, books_balance, results, serving, table

import longrein

AGENTS = ["a", "b", "c", "=d/é,"]


class Naive:
    """One episode, kept as plain lists."""

    def __init__(self):
        self.lives, self.living, self.ended, self.length = [], {}, set(), 0

    def life(self, agent):
        if agent not in self.living:
            self.living[agent] = {"agent": agent, "early": 0, "steps": []}
            self.lives.append(self.living[agent])
            self.ended.discard(agent)
        return self.living[agent]

    def act(self, observations, logged):
        self.length += 1
        for agent, (tag, _) in observations.items():
            self.life(agent)["steps"].append({"tag": tag, "reward": 0, "trained": not logged})

    def pay(self, rewards):
        for agent, reward in rewards.items():
            life = self.life(agent)
            if life["steps"]:
                life["steps"][-1]["reward"] += reward
            else:
                life["early"] += reward

    def end(self, agent, seen, truncated):
        steps = self.living.pop(agent)["steps"]
        self.ended.add(agent)
        if steps and truncated and not seen:
            steps[-1]["trained"] = False

    def rewards(self):
        return [(life["agent"], life["early"] + total(life["steps"])) for life in self.lives]


def total(steps):
    return sum(step["reward"] for step in steps)


def play_at_random(client, rng):
    """Interleaves several episodes, and returns their models in the order that they ended."""
    playing, ended, tags = {}, [], iter(range(10**6))
    for _ in range(900):
        if len(playing) < 3:
            playing[client.start_episode()] = Naive()
        episode, model = rng.choice(list(playing.items()))
        agents, roll = rng.sample(AGENTS, rng.randint(1, 3)), rng.random()
        seen, truncated = rng.random() < 0.5, rng.random() < 0.5
        if roll < 0.45:
            observations, logged = {agent: [next(tags), 0] for agent in agents}, roll < 0.08
            if logged:
                client.log_action(episode, observations, dict.fromkeys(agents, 0))
            else:
                client.get_action(episode, observations)
            model.act(observations, logged)
        elif roll < 0.8:
            rewards = {agent: rng.choice([-3, -0.5, 1, 2.25]) for agent in agents}
            if model.ended & set(agents):
                with pytest.raises(longrein.CallRefused):
                    client.log_returns(episode, rewards)
            else:
                client.log_returns(episode, rewards)
                model.pay(rewards)
        elif roll < 0.93 and agents[0] in model.living:
            client.end_agent(episode, agents[0], [0, 0] if seen else None, truncated)
            model.end(agents[0], seen, truncated)
        elif roll >= 0.93:
            last = dict.fromkeys(model.living, [0, 0]) if seen else None
            client.end_episode(episode, last, truncated)
            for agent in list(model.living):
                model.end(agent, seen, truncated)
            ended.append(playing.pop(episode))
    for episode, model in playing.items():
        client.end_episode(episode)
        ended.append(model)
    return ended


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("path", WIRE_PATHS)
def test_totals_agree_with_a_naive_model(path, seed, run, learner):
    algorithm = {"batch_size": 1, "max_staleness": 10**6}
    with serving(run, MANY_AGENTS | {"record": True, "algorithm": algorithm}) as trainer:
        with connect(path, trainer.address) as client:
            models = play_at_random(client, random.Random(seed))
    steps = [step for model in models for life in model.lives for step in life["steps"]]
    returns = [sum(reward for _, reward in model.rewards()) for model in models]

    learned = Counter((memoryview(step.obs).cast("f")[0], step.reward) for step in learner.steps)
    assert learned == Counter((step["tag"], step["reward"]) for step in steps if step["trained"])

    episodes = [(int(row["length"]), float(row["reward"])) for row in table(run, "episodes")]
    assert episodes == [(model.length, reward) for model, reward in zip(models, returns)]
    lives = [(row["agent"].lstrip("'"), float(row["reward"])) for row in table(run, "agents")]
    assert lives == [life for model in models for life in model.rewards()]

    rows, scalars = results(run), board(run)
    assert all(books_balance(row) for row in rows)
    assert rows[-1]["steps_accepted"] == len(steps)
    counts = [row["episodes_this_iter"] for row in rows if row["episodes_this_iter"]]
    shown = sum(count * mean for count, (_, mean) in zip(counts, scalars["episode_reward_mean"]))
    assert shown == pytest.approx(sum(r for r, model in zip(returns, models) if model.length))

    recorded = list(longrein.read_episodes(run))
    assert [episode.total_reward for episode in recorded] == returns
    pairs = Counter(
        (observation[0], reward)
        for episode in recorded
        for agent in episode.agents.values()
        for observation, reward in zip(agent.obs, agent.rewards)
    )
    assert pairs == Counter((step["tag"], step["reward"]) for step in steps)
