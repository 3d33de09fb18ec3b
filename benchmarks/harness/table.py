"""Show the results: a Markdown table and a plot, in docs/."""

from harness.plan import ROWS
from harness.rows import UNITS, Fixed, Row, Samples
from pages import DOCS, publish

PLOT = DOCS / "performance.png"
HEADER = ["Measure", "Longrein", "Best peer", "Ratio", "Target", "", "Runs"]
_MET, _MISSED, _UNJUDGED = "#2a6fb0", "#d9822b", "#999999"


def cells(row: Row, samples: Samples) -> list[str]:
    def shown(value: float | None) -> str:
        return "no result" if value is None else f"{_rounded(value)} {UNITS[row.figure]}"

    ours, rival, ratio = (
        samples[row.ours.contender.name],
        row.best_rival(samples),
        row.ratio(samples),
    )
    theirs = [f"{shown(rival.value)} ({rival.name})"] if rival else []
    for job in row.jobs()[1:]:
        median = row.median(samples.get(job.contender.name, []))
        if median is None or job is row.limit:
            theirs.append(f"{job.contender.name}: {shown(median)}")
    target = f"≤ {row.within:g}×" if row.within else f"≥ {row.at_least:g}×" if row.at_least else ""
    verdict = "met" if target and ratio is not None and row.is_met(ratio) else "**missed**"
    return [
        row.title,
        shown(row.median(ours)),
        "; ".join(theirs),
        "" if ratio is None else f"{_rounded(ratio)}×",
        target,
        verdict if target else "",
        str(len(ours)),
    ]


def render(results: dict) -> None:
    measured = [
        (row, results["rows"][row.name]) for row in ROWS.values() if row.name in results["rows"]
    ]
    lines = [HEADER, ["---"] * len(HEADER), *(cells(row, samples) for row, samples in measured)]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    versions = "\n".join(
        f"- {name}: {', '.join(' '.join(pair) for pair in packages.items())}"
        for name, packages in results["versions"].items()
    )
    picture = f"![Each ratio beside its target]({PLOT.name})"
    text = f"{picture}\n\n{table}\n\nMeasured on {results['hardware']}, with:\n\n{versions}\n"
    publish("performance.md", "results", text)
    _plot(measured)


def _rounded(value: float) -> str:
    short = float(f"{value:.3g}")
    return f"{short:,.0f}" if short >= 100 else f"{short:g}"


def _plot(measured: list[tuple[Row, Samples]]) -> None:
    """Only the rows that set Longrein against another library."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    bars = [
        (row, samples, ratio)
        for row, samples in measured
        if not isinstance(row.rivals, Fixed) and row.rivals[0].contender.folder
        if (ratio := row.ratio(samples))
    ]
    figure = Figure(figsize=(9, 1.2 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (row, samples, ratio) in enumerate(bars):
        colour = _UNJUDGED if not row.at_least else _MET if row.is_met(ratio) else _MISSED
        axes.barh(place, ratio - 1, left=1, color=colour, height=0.7)
        if row.at_least:
            axes.plot([row.at_least] * 2, [place - 0.4, place + 0.4], color="black")
        label = f"  {_rounded(ratio)}× {row.best_rival(samples).name}"
        axes.text(max(ratio, row.at_least or 1), place, label, va="center", fontsize=8)
    axes.set_xscale("log")
    axes.set_xlim(right=5 * max([50, *(ratio for _, _, ratio in bars)]))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(bars)), [row.name for row, _, _ in bars], fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel("Times better than the best peer. A black line marks the target.")
    axes.spines[["top", "right"]].set_visible(False)
    key = {"met": _MET, "missed": _MISSED, "no target": _UNJUDGED}
    axes.legend(handles=[Patch(color=c, label=name) for name, c in key.items()], loc="lower right")
    figure.savefig(PLOT, dpi=100)
