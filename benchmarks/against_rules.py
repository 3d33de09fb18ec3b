"""Train the job shop or the traffic lights, and evaluate the policy beside the usual rules.

python benchmarks/against_rules.py job_shop traffic_lights    # writes into their pages in docs/
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from pages import publish

import longrein
from longrein.training.evaluation.statistics import describe

EXAMPLES = Path(__file__).parents[1] / "examples"


class Contest(NamedTuple):
    parameter: str
    rules: list[str]
    episodes: int
    metrics: list[str]
    """The first is what the reward stands for. Lower is better."""


CONTESTS = {
    "job_shop": Contest(
        "rule", ["fifo", "shortest", "weighted_shortest"], 100, ["cost_per_job", "hours_waited"]
    ),
    "traffic_lights": Contest(
        "controller", ["fixed", "actuated"], 30, ["delay_per_car", "standing_per_car"]
    ),
}


def interval(values: list[float], sign: str = "") -> str:
    summary = describe(values)
    return f"{summary['mean']:{sign}.2f} ± {summary['ci95_high'] - summary['mean']:.2f}"


def table(example: str, contest: Contest) -> str:
    with tempfile.TemporaryDirectory() as run:
        seconds = longrein.train(EXAMPLES / example / "run.toml", run, quiet=True)["time_total_s"]
        played = {}
        for rule in ["learned", *contest.rules]:
            overrides = {f"parameters.{contest.parameter}": rule}
            report = longrein.evaluate(run, episodes=contest.episodes, overrides=overrides)
            played[rule] = [episode.metrics for episode in report.episodes]
    first = contest.metrics[0]
    names = [contest.parameter, *contest.metrics]
    rows = [[*(f"`{name}`" for name in names), f"Learned minus this, in `{first}`"]]
    rows.append(["---"] * len(rows[0]))
    for rule, episodes in played.items():
        gaps = [ours[first] - theirs[first] for ours, theirs in zip(played["learned"], episodes)]
        means = [interval([episode[name] for episode in episodes]) for name in contest.metrics]
        rows.append([f"`{rule}`", *means, "" if rule == "learned" else interval(gaps, "+")])
    method = (
        f"One run of seed 0, which trained for {seconds:.0f} s. Each row is the same "
        f"{contest.episodes} held-out seeds,\nas a mean with its 95% interval. Lower is better.\n\n"
    )
    return method + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or CONTESTS:
        print(text := table(name, CONTESTS[name]), flush=True)
        publish(f"{name.replace('_', '-')}.md", "figures", text)
