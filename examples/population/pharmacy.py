"""A pharmacy in SimPy: each morning it orders 0 to 3 boxes, which come a day or two later."""

import random

import simpy

from longrein import PolicyClient, TrainingFinished

DAYS, BOX, CUSTOMERS_A_DAY = 30, 8, 10
MARGIN, STORAGE_COST = 1.0, 0.1


class Pharmacy:
    def __init__(self, seed):
        self.env, self.rng = simpy.Environment(), random.Random(seed)
        self.stock, self.ordered, self.sold, self.missed = 2 * BOX, 0, 0, 0
        self.env.process(self.customers())

    def customers(self):
        while True:
            yield self.env.timeout(self.rng.expovariate(CUSTOMERS_A_DAY))
            if self.stock:
                self.stock, self.sold = self.stock - 1, self.sold + 1
            else:
                self.missed += 1

    def delivery(self, amount):
        self.ordered += amount
        yield self.env.timeout(self.rng.uniform(1, 2))
        self.stock, self.ordered = self.stock + amount, self.ordered - amount


def run_a_month(client):
    episode = client.start_episode()
    assignment = client.assignment(episode)  # Whose episode this is, and that trial's parameters.
    shop = Pharmacy(assignment.seed)
    for day in range(DAYS):
        boxes = client.get_action(episode, [shop.stock, shop.ordered])
        sold, missed = shop.sold, shop.missed
        shop.env.process(shop.delivery(boxes * BOX))
        shop.env.run(until=day + 1)
        profit = MARGIN * (shop.sold - sold) - STORAGE_COST * shop.stock
        penalty = assignment.parameters["missed_sale_penalty"] * (shop.missed - missed)
        client.log_returns(episode, profit - penalty)
        client.log_metric(episode, "profit", profit, reduce="sum")
    fill_rate = shop.sold / (shop.sold + shop.missed)
    client.log_metric(episode, "fill_rate", fill_rate)
    client.end_episode(episode, [shop.stock, shop.ordered], truncated=True)
    print(f"trial {assignment.trial}: fill rate {fill_rate:.3f}")


with PolicyClient() as client:
    try:
        while True:
            run_a_month(client)
    except TrainingFinished:
        pass
