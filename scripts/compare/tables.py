"""Results as tables, in plain text or Markdown."""

from dataclasses import dataclass

from .catalogue import ROWS
from .metrics import Metric
from .results import Entry, Results
from .rows import OPEN_MPI, OURS


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    lines: list[list[str]]

    def text(self) -> str:
        lines = [self.header, *self.lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n".join([self.title, *padded])

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.lines]
        return "\n".join([f"## {self.title}", "", *(f"| {' | '.join(line)} |" for line in lines)])


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")


def with_spread(entry: Entry, metric: Metric) -> str:
    low, high = entry.spread(metric)
    return f"{number(entry.median(metric))} {metric.unit} ({number(low)}-{number(high)})"


def leaders_table(results: Results) -> Table:
    lines = []
    for row in results.rows():
        leaders, metric = results.leaders(row), row.metrics[0]
        for place, (group, entry) in enumerate(leaders.items()):
            ratio = ""
            if OURS in leaders and group != OURS and entry.median(metric) > 0:
                ratio = f"{number(leaders[OURS].median(metric) / entry.median(metric))}x"
            also = [
                f"{other.name} {number(entry.median(other))} {other.unit}"
                for other in row.metrics[1:]
                if other.name in entry.figures and entry.median(other) > 0
            ]
            notes = ", ".join([entry.contestant, *also])
            lines.append(["" if place else row.id, group, with_spread(entry, metric), ratio, notes])
    header = ["Row", "Group", "Median (range)", "Tensorwire / it", "Best contestant"]
    return Table("Figures", header, lines)


def targets_table(results: Results) -> Table:
    verdicts = results.verdicts()
    lines = []
    for one in verdicts:
        unit = one.unit if one.reference else f" {one.unit}"
        lines.append(
            [
                one.row,
                f"{one.subject} / {one.reference}" if one.reference else one.subject,
                one.metric,
                f"{number(one.value)}{unit}",
                f"{'at least' if one.at_least else 'at most'} {one.bound:.3g}{unit}",
                "met" if one.met else "MISSED",
            ]
        )
    title = f"Targets: {sum(one.met for one in verdicts)} of {len(verdicts)} met"
    return Table(title, ["Row", "Of", "Metric", "Measured", "Target", "Verdict"], lines)


def entries_table(results: Results) -> Table:
    lines = []
    for row in ROWS:
        metric = row.metrics[0]
        for entry in results.entries:
            if entry.row == row.id and entry.figures:
                lines.append([row.id, entry.contestant, with_spread(entry, metric)])
            elif entry.row == row.id and entry.dropped_at is not None:
                figure = f"{number(entry.dropped_at)} {metric.unit} (calibration only)"
                lines.append([row.id, entry.contestant, figure])
    return Table("Every contestant", ["Row", "Contestant", "Median (range)"], lines)


def failures_table(results: Results) -> Table:
    lines = [
        [entry.row, entry.contestant, str(len(entry.errors)), entry.errors[0].replace("|", "/")]
        for entry in results.entries
        if entry.errors
    ]
    return Table("Failures", ["Row", "Contestant", "Rounds", "First reason"], lines)


def library_of(contestant: str) -> str:
    return OPEN_MPI if contestant.startswith(OPEN_MPI) else contestant.split()[0]


def conditions(results: Results) -> str:
    loaded = sorted({f"{library_of(name)} {version}" for name, version in results.versions.items()})
    sentences = [
        results.machine,
        f"Rounds: {results.rounds}, of {results.seconds:g} s a run",
        f"Buffers: {'cold' if results.cold else 'warm'}",
        "Latency is a run's mean, one way",
    ]
    if loaded:
        sentences.append(f"Loaded: {', '.join(loaded)}")
    if results.checkpoint:
        sentences.append(f"Checkpoint: {results.checkpoint}")
    if results.overrides:
        sentences.append(f"Set in the environment: {', '.join(results.overrides)}")
    return ". ".join(sentences) + "."


def render(results: Results, *, markdown: bool, everyone: bool) -> str:
    tables = [entries_table(results)] if everyone else []
    tables += [leaders_table(results), targets_table(results), failures_table(results)]
    texts = [table.markdown() if markdown else table.text() for table in tables if table.lines]
    return "\n\n".join([conditions(results), *texts]) + "\n"
