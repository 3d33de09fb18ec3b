"""A job shop in SimPy. Whenever a machine comes free and has a choice, it asks which job is next.

Every job costs 1, 2 or 4 for each hour that it waits. A machine chooses among six candidates: the
shortest and the oldest job of each of the three rates.
"""

import math
import random
from dataclasses import dataclass

import simpy

from longrein import PolicyClient, TrainingFinished

MACHINES, JOBS, RATES = 4, 150, (1, 2, 4)
JOBS_AN_HOUR = 1.2  # Three operations of an hour each, on average: machines are 90% busy.
POLICIES = {
    "machines": {
        "agents": ["machine_*"],
        "observation": {"type": "box", "shape": [3 * len(RATES)]},
        "action": {"type": "discrete", "n": 2 * len(RATES)},
    }
}


@dataclass(eq=False)
class Operation:
    hours: float
    rate: int
    queued_at: float
    done: simpy.Event


RULES = {  # The candidate with the lowest value goes first.
    "fifo": lambda operation: operation.queued_at,
    "shortest": lambda operation: operation.hours,
    "weighted_shortest": lambda operation: operation.hours / operation.rate,
}


class Machine:
    def __init__(self, name, env, client, episode):
        self.name, self.env, self.client, self.episode = name, env, client, episode
        self.rule = client.assignment(episode).parameters["rule"]
        self.queue, self.tickets, self.charged_at = [], simpy.Container(env), 0.0
        env.process(self.work())

    def submit(self, hours, rate):
        self.charge()
        self.queue.append(Operation(hours, rate, self.env.now, self.env.event()))
        self.tickets.put(1)
        return self.queue[-1].done

    def work(self):
        while True:
            yield self.tickets.get(1)
            self.charge()
            operation = self.choose() if len(self.queue) > 1 else self.queue[0]
            self.queue.remove(operation)
            yield self.env.timeout(operation.hours)
            operation.done.succeed()

    def charge(self):
        """The machine pays for its own queue, up to now."""
        cost = (self.env.now - self.charged_at) * sum(waiting.rate for waiting in self.queue)
        self.charged_at = self.env.now
        if cost:
            self.client.log_returns(self.episode, {self.name: -cost})

    def choose(self):
        candidates, seen = [], []
        for rate in RATES:
            alike = [waiting for waiting in self.queue if waiting.rate == rate]
            pair = [min(alike, key=RULES["shortest"]), alike[0]] if alike else [None, None]
            candidates += pair
            seen += [len(alike), *(math.log(one.hours) if one else 0.0 for one in pair)]
        observation, mask = {self.name: seen}, {self.name: [bool(one) for one in candidates]}
        if self.rule == "learned":
            actions = self.client.get_action(self.episode, observation, mask, time=self.env.now)
        else:
            actions = {self.name: candidates.index(min(self.queue, key=RULES[self.rule]))}
            self.client.log_action(self.episode, observation, actions, mask, time=self.env.now)
        return candidates[actions[self.name]]


def run_an_order_book(client):
    episode = client.start_episode()
    env, rng = simpy.Environment(), random.Random(client.assignment(episode).seed)
    machines = [Machine(f"machine_{index}", env, client, episode) for index in range(MACHINES)]

    def job(arrival, rate, route):
        yield env.timeout(arrival)
        for machine, hours in route:
            yield machine.submit(hours, rate)
        waited = env.now - arrival - sum(hours for _, hours in route)
        client.log_metric(episode, "cost_per_job", rate * waited)
        client.log_metric(episode, "hours_waited", waited)
        client.log_metric(episode, "longest_wait", waited, reduce="max")

    arrival = 0.0  # All is drawn beforehand, so that a seed gives every rule the same jobs.
    for _ in range(JOBS):
        arrival += rng.expovariate(JOBS_AN_HOUR)
        visited = rng.sample(machines, rng.randint(2, MACHINES))
        route = [(machine, rng.uniform(0.1, 1.9)) for machine in visited]
        env.process(job(arrival, rng.choice(RATES), route))
    env.run()
    client.end_episode(episode, time=env.now)


with PolicyClient(policies=POLICIES) as client:
    try:
        while True:
            run_an_order_book(client)
    except TrainingFinished:
        pass
