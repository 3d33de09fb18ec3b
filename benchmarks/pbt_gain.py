"""Does PBT beat the same trials run independently, from a wide range of learning rates?

python benchmarks/pbt_gain.py    # writes its figures into docs/population.md
"""

import statistics
import tempfile

from pages import publish

import longrein

ENV, SIZE, STEPS, INTERVAL, RANGE, SEEDS = "Pendulum-v1", 4, 60_000, 6_000, [1e-5, 1e-1], range(5)


def best_trials_score(scheduler: str, seed: int) -> float:
    """The same seed gives both schedulers the same trials to start from."""
    population = {"size": SIZE, "scheduler": scheduler, "interval_steps": INTERVAL}
    settings = {
        "seed": seed,
        "env": {"id": ENV, "count": 4},
        "population": population | {"search": {"algorithm.lr": {"log_uniform": RANGE}}},
        "stop": {"steps": STEPS},
    }
    with tempfile.TemporaryDirectory() as run:
        longrein.train(settings, run, quiet=True)
        report = longrein.evaluate(run, episodes=100, workers=0)
        return statistics.mean(episode.reward for episode in report.episodes)


def main() -> None:
    lines = [
        f"`python benchmarks/pbt_gain.py` trains {SIZE} trials on {ENV} for {STEPS:,} steps each,",
        f"with learning rates drawn from {RANGE[0]:g} to {RANGE[1]:g} and a comparison every",
        f"{INTERVAL:,} steps. Each figure is the best trial's mean return over 100 fresh episodes.",
        "",
        f"| Scheduler | {' | '.join(f'Seed {seed}' for seed in SEEDS)} | Median |",
        "|---" * (len(SEEDS) + 2) + "|",
    ]
    for scheduler in ("none", "pbt"):
        scores = [best_trials_score(scheduler, seed) for seed in SEEDS]
        cells = " | ".join(f"{score:.0f}" for score in [*scores, statistics.median(scores)])
        lines.append(f"| `{scheduler}` | {cells} |")
        print(lines[-1], flush=True)
    publish("population.md", "pbt-gain", "\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
