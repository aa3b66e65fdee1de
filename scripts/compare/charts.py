"""Results as SVG charts. Their colours read on both light and dark backgrounds."""

import math
from html import escape

from .results import Results
from .rows import (
    BEST_UCX,
    DEFAULT_UCX,
    OURS,
    OURS_CPP,
    OURS_INTO,
    OURS_POLL,
    RELEASE,
    RELEASE_POLL,
    TENSORPIPE,
    Row,
    size_name,
)
from .tables import number

WIDTH = 760
INK = "#768390"
COLOURS = {
    OURS: "#2f81f7",
    OURS_POLL: "#1b9aaa",
    OURS_INTO: "#1b9aaa",
    OURS_CPP: "#1b9aaa",
    RELEASE: "#57ab5a",
    RELEASE_POLL: "#57ab5a",
    BEST_UCX: "#d9730d",
    DEFAULT_UCX: "#b08800",
    TENSORPIPE: "#b15ad6",
}
# Lines differ by more than colour. The bare limits are dotted, in ink.
DASHES = {
    OURS: "none",
    RELEASE: "4 2",
    BEST_UCX: "none",
    DEFAULT_UCX: "8 4",
    TENSORPIPE: "10 3 2 3",
}


def text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(words)}</text>'


def line(points: list[tuple[float, float]], style: str) -> str:
    pairs = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{pairs}" fill="none" {style}/>'


def document(title: str, height: float, shapes: list[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="{INK}">'
    )
    heading = text(12, 24, title, style='font-size="16" font-weight="bold"')
    return "\n".join([opening, f"<title>{escape(title)}</title>", heading, *shapes, "</svg>\n"])


def tick_step(top: float) -> float:
    """A round step that reaches `top` in at most six."""
    power = 10.0 ** math.floor(math.log10(top / 6))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= top)


def sweep_chart(results: Results, rows: list[Row]) -> str:
    """A line for each group over the sizes, with whiskers for the rounds' range."""
    left, right, top, bottom = 50, WIDTH - 170, 48, 340
    metric = rows[0].metrics[0]
    leaders = [results.leaders(row) for row in rows]
    highest = max(entry.spread(metric)[1] for column in leaders for entry in column.values())
    step = tick_step(highest)
    ticks = math.ceil(highest / step)

    def x(column: int) -> float:
        return left + (right - left) * (column + 0.5) / len(rows)

    def y(value: float) -> float:
        return bottom - (bottom - top) * value / (ticks * step)

    shapes = [text(x(i), bottom + 22, size_name(r.case.size), "middle") for i, r in enumerate(rows)]
    for value in (tick * step for tick in range(ticks + 1)):
        shapes.append(line([(left, y(value)), (right, y(value))], f'stroke="{INK}" opacity=".3"'))
        shapes.append(text(left - 8, y(value) + 4, f"{value:g}", "end"))
    groups = [group for group in rows[0].groups if any(group in column for column in leaders)]
    for place, group in enumerate(groups):
        colour = COLOURS.get(group, INK)
        stroke = (
            f'stroke="{colour}" stroke-width="{3.5 if group == OURS else 2}" '
            f'stroke-dasharray="{DASHES.get(group, "2 4")}"'
        )
        points = []
        for i, column in enumerate(leaders):
            if group in column:
                middle = y(column[group].median(metric))
                points.append((x(i), middle))
                whisker = [(x(i), y(end)) for end in column[group].spread(metric)]
                shapes.append(line(whisker, f'stroke="{colour}" opacity=".6"'))
                shapes.append(f'<circle cx="{x(i):.1f}" cy="{middle:.1f}" r="3" fill="{colour}"/>')
        key = top + 8 + 24 * place
        shapes += [line(points, stroke), line([(right + 16, key), (right + 48, key)], stroke)]
        shapes.append(text(right + 56, key + 4, group))
    buffers = "cold" if results.cold else "warm"
    return document(f"{rows[0].sweep}, {metric.unit} ({buffers} buffers)", bottom + 40, shapes)


def bar_chart(results: Results, title: str, rows: list[Row]) -> str:
    """A block of bars for each row, each block on a scale of its own."""
    left, longest, pitch = 160, WIDTH - 270, 20
    shapes = []
    y = 36
    for row in rows:
        metric = row.metrics[0]
        better = "higher" if metric.higher_is_better else "lower"
        y += pitch
        shapes.append(text(12, y, f"{row.title} ({better} is better)", style='font-weight="bold"'))
        figures = {group: entry.median(metric) for group, entry in results.leaders(row).items()}
        scale = longest / (max(figures.values()) or 1)
        for group, figure in figures.items():
            y += pitch
            length = max(1, figure * scale)
            shapes += [
                text(left - 8, y, group, "end"),
                f'<rect x="{left}" y="{y - 12}" width="{length:.1f}" height="15" '
                f'fill="{COLOURS.get(group, INK)}"/>',
                text(left + length + 6, y, f"{number(figure)} {metric.unit}"),
            ]
        y += pitch // 2
    return document(title, y + 6, shapes)


def charts(results: Results) -> dict[str, str]:
    """By file name."""
    sweeps: dict[str, list[Row]] = {}
    blocks: dict[tuple[str, str], list[Row]] = {}
    for row in results.rows():
        if row.sweep:
            sweeps.setdefault(row.id.rpartition("-")[0], []).append(row)
        elif row.transport == "python":
            blocks.setdefault(("python", "From Python"), []).append(row)
        elif row.transport == "rpc":
            blocks.setdefault(("rpc", "PyTorch RPC"), []).append(row)
        elif row.case.one_sided:
            blocks.setdefault(("one-sided", "Get and put"), []).append(row)
        elif "-work-" in row.id:
            blocks.setdefault((f"{row.transport}-work", "Workloads"), []).append(row)
        else:
            blocks.setdefault(("small", "Small messages and overheads"), []).append(row)
    drawn = {f"{name}.svg": sweep_chart(results, rows) for name, rows in sweeps.items()}
    for (name, title), rows in blocks.items():
        drawn[f"{name}.svg"] = bar_chart(results, title, rows)
    return drawn
