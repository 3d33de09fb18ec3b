"""A simulator that owns its loop: three robots fetch parcels on a grid, and take them to a dock."""

from __future__ import annotations

import random
from dataclasses import dataclass

from longrein import PolicyClient, TrainingFinished

SIZE, SHIFT_STEPS = 6, 50
DOCK = (0, 0)
MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]
POLICIES = {
    "robots": {
        "agents": ["robot_*"],
        "observation": {"type": "box", "shape": [5]},
        "action": {"type": "discrete", "n": len(MOVES)},
    }
}

Cell = tuple[int, int]


def on_floor(cell: Cell) -> bool:
    return 0 <= cell[0] < SIZE and 0 <= cell[1] < SIZE


def any_shelf(rng: random.Random) -> Cell:
    return divmod(rng.randrange(1, SIZE * SIZE), SIZE)


@dataclass
class Robot:
    at: Cell
    parcel: Cell
    loaded: bool = False
    delivered: int = 0

    def observation(self) -> list[float]:
        return [*self.at, self.parcel[0] - self.at[0], self.parcel[1] - self.at[1], self.loaded]

    def mask(self) -> list[bool]:
        return [on_floor(self._after(move)) for move in range(len(MOVES))]

    def drive(self, move: int, rng: random.Random) -> float:
        """The reward: 0.5 for picking a parcel up, and 1 for delivering it."""
        self.at = self._after(move)
        if not self.loaded and self.at == self.parcel:
            self.loaded = True
            return 0.5
        if self.loaded and self.at == DOCK:
            self.loaded, self.parcel, self.delivered = False, any_shelf(rng), self.delivered + 1
            return 1.0
        return 0.0

    def _after(self, move: int) -> Cell:
        return self.at[0] + MOVES[move][0], self.at[1] + MOVES[move][1]


def work_a_shift(client: PolicyClient) -> None:
    episode = client.start_episode()
    rng = random.Random(client.assignment(episode).seed)
    robots = {f"robot_{index}": Robot(DOCK, any_shelf(rng)) for index in range(3)}
    for _ in range(SHIFT_STEPS):
        observations = {name: robot.observation() for name, robot in robots.items()}
        masks = {name: robot.mask() for name, robot in robots.items()}
        moves = client.get_action(episode, observations, masks)
        client.log_returns(episode, {name: robots[name].drive(moves[name], rng) for name in moves})
    client.log_metric(episode, "parcels_delivered", sum(r.delivered for r in robots.values()))
    last = {name: robot.observation() for name, robot in robots.items()}
    client.end_episode(episode, last, truncated=True)


def main() -> None:
    with PolicyClient(policies=POLICIES) as client:
        try:
            while True:
                work_a_shift(client)
        except TrainingFinished:
            print("Training has finished.")


if __name__ == "__main__":
    main()
