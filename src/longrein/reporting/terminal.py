"""The live view of a run on a terminal."""

from __future__ import annotations

from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from longrein.reporting.status import RunStatus
from longrein.reporting.wording import printable, summary, trial_table

_BAR_WIDTH = 40
_SECONDS_A_ROW = 0.1


class TerminalView:
    """Everything goes through `Text`, so that nothing is read as markup."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False)
        self._live.start()
        self._due = 0.0

    def show(self, status: RunStatus, rate: float | None, seconds: float) -> None:
        # Laying out a table takes about a millisecond a row, so a long one is drawn less often.
        if seconds >= self._due:
            self._due = seconds + _SECONDS_A_ROW * len(status.trials)
            self._live.update(_picture(status, rate, seconds, status.hint), refresh=True)

    def say(self, text: str, warning: bool) -> None:
        self._console.print(Text(text, style="yellow" if warning else ""), soft_wrap=True)

    def finish(self, status: RunStatus, rate: float | None, seconds: float) -> None:
        self._live.update(_picture(status, rate, seconds, None))
        self._live.stop()


def _picture(status: RunStatus, rate: float | None, seconds: float, hint: str | None) -> Group:
    parts: list[RenderableType] = [Text(printable(hint) + "\n", style="cyan")] if hint else []
    fraction = status.fraction
    bar = ProgressBar(None if fraction is None else 1.0, fraction or 0.0, _BAR_WIDTH)
    done = "" if fraction is None else f"{fraction:.0%}  "
    line = Table.grid(padding=(0, 2))
    line.add_row(bar, Text(f"{done}{timedelta(seconds=int(seconds))}"))
    parts += [line, Text(summary(status, rate), style="bold")]
    if len(status.trials) > 1:
        headings, *rows = trial_table(status)
        table = Table(box=None, pad_edge=False)
        for heading in headings:
            table.add_column(Text(heading), justify="right", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        parts.append(table)
    return Group(*parts)
