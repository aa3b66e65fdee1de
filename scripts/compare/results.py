"""A run's figures, and what they say about the targets."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from statistics import geometric_mean, median

from .catalogue import ROWS, SWEEP_TARGETS
from .metrics import Metric
from .rows import Row, Target


@dataclass
class Entry:
    """One contestant in one row."""

    row: str
    contestant: str
    groups: list[str]
    # For each metric's name, a figure from every round.
    figures: dict[str, list[float]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    # Its figure in the calibration, if that put it out of the rounds.
    dropped_at: float | None = None

    def median(self, metric: Metric) -> float:
        return median(self.figures[metric.name])

    def spread(self, metric: Metric) -> tuple[float, float]:
        return min(self.figures[metric.name]), max(self.figures[metric.name])


@dataclass(frozen=True)
class Verdict:
    row: str
    metric: str
    subject: str
    reference: str | None
    # The ratio to the reference, or without one the figure itself.
    value: float
    unit: str
    at_least: bool
    bound: float
    met: bool


def judge(row: str, metric: Metric, target: Target, value: float) -> Verdict:
    at_least = metric.higher_is_better
    return Verdict(
        row,
        metric.name,
        target.subject,
        target.reference,
        value,
        "x" if target.reference else metric.unit,
        at_least,
        target.bound,
        value >= target.bound if at_least else value <= target.bound,
    )


@dataclass
class Results:
    machine: str
    rounds: int
    seconds: float
    cold: bool
    # The names of the variables that took Tensorwire off its defaults.
    overrides: list[str]
    versions: dict[str, str]
    entries: list[Entry]
    # The name of the file that the checkpoint's row sent, if it was given one.
    checkpoint: str = ""

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        saved["entries"] = [Entry(**entry) for entry in saved["entries"]]
        return Results(
            **{one.name: saved[one.name] for one in fields(Results) if one.name in saved}
        )

    def to_json(self) -> str:
        """With medians and verdicts for other readers. `load` works them out again."""
        medians = {
            row.id: {
                group: {"contestant": best.contestant}
                | {metric.name: best.median(metric) for metric in row.metrics}
                for group, best in self.leaders(row).items()
            }
            for row in self.rows()
        }
        verdicts = [asdict(verdict) for verdict in self.verdicts()]
        return json.dumps(asdict(self) | {"medians": medians, "verdicts": verdicts}, indent=1)

    def rows(self) -> list[Row]:
        measured = {entry.row for entry in self.entries if entry.figures}
        return [row for row in ROWS if row.id in measured]

    def leaders(self, row: Row) -> dict[str, Entry]:
        """The best entry of each group that has figures in this row."""
        metric = row.metrics[0]
        entries = [entry for entry in self.entries if entry.row == row.id and entry.figures]
        entries.sort(key=lambda entry: entry.median(metric), reverse=metric.higher_is_better)
        return {
            group: members[0]
            for group in row.groups
            if (members := [entry for entry in entries if group in entry.groups])
        }

    def value(self, row: Row, target: Target) -> float | None:
        metric = target.metric or row.metrics[0]
        leaders = self.leaders(row)
        if target.subject not in leaders:
            return None
        own = leaders[target.subject].median(metric)
        if target.reference is None:
            return own
        reference = leaders.get(target.reference)
        return own / reference.median(metric) if reference else None

    def verdicts(self) -> list[Verdict]:
        """Of the targets whose figures are all here."""
        verdicts = [
            judge(row.id, target.metric or row.metrics[0], target, value)
            for row in self.rows()
            for target in row.targets
            if (value := self.value(row, target)) is not None
        ]
        for title, target in SWEEP_TARGETS.items():
            rows = [row for row in ROWS if row.sweep == title]
            ratios = [ratio for row in rows if (ratio := self.value(row, target)) is not None]
            if len(ratios) == len(rows):
                name = f"{rows[0].id.rpartition('-')[0]}, geometric mean"
                verdicts.append(judge(name, rows[0].metrics[0], target, geometric_mean(ratios)))
        return verdicts
