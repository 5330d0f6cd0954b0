"""Draws each review of two k6 runs as a dot: when it was sent, how long it took, and who answered."""

import csv
import math
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

OUTCOMES = {
    "webhook": ("#0072b2", "the webhook's verdict"),
    "allow": ("#009e73", "allowed by a rule"),
    "deny": ("#e69f00", "denied by a rule"),
    "lost": ("#d0021b", "no answer"),
}
WIDTH, HEIGHT, TOP = 360, 220, 40


class Point(NamedTuple):
    sent: float
    milliseconds: float
    outcome: str


def read(folder: Path) -> list[Point]:
    with (folder / "points.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric_name"] == "answer_time"]
    tagged = [(dict(parse_qsl(row["extra_tags"])), float(row["metric_value"])) for row in rows]
    return [Point(float(tags["sent"]), milliseconds, tags["outcome"]) for tags, milliseconds in tagged]


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {more}>{words}</text>'


def panel(left: int, title: str, points: list[Point], seconds: int) -> list[str]:
    def x(sent: float) -> int:
        return round(left + WIDTH * min(sent / seconds, 1))

    def y(milliseconds: float) -> int:
        return round(TOP + HEIGHT * (1 - math.log10(max(milliseconds, 1)) / 4))

    lost = sum(point.outcome == "lost" for point in points)
    parts = [
        f'<rect x="{x(seconds / 3)}" y="{TOP}" width="{WIDTH // 3}" height="{HEIGHT}" fill="#eee"/>',
        text(left + WIDTH / 2, TOP - 18, f"{title}: {lost:,} of {len(points):,} unanswered", more='font-weight="bold"'),
        text(left + WIDTH / 2, TOP + HEIGHT * 0.42, "webhook hangs", more='fill="#666"'),
    ]
    for milliseconds, label in ((1, "≤1 ms"), (10, "10 ms"), (100, "100 ms"), (1000, "1 s"), (10000, "10 s")):
        parts.append(f'<path d="M{left} {y(milliseconds)}h{WIDTH}" stroke="#ccc"/>')
        parts.append(text(left - 6, y(milliseconds) + 4, label, "end"))
    parts += [text(x(seconds * n / 3), TOP + HEIGHT + 18, f"{seconds * n / 3:.0f} s") for n in range(4)]
    for outcome, (colour, _) in OUTCOMES.items():
        dots = sorted({(x(point.sent), y(point.milliseconds)) for point in points if point.outcome == outcome})
        path = "".join(f"M{across} {down}h.1" for across, down in dots)
        parts.append(f'<path d="{path}" stroke="{colour}" stroke-width="4" stroke-linecap="round" opacity=".8"/>')
    return parts


def draw(direct: list[Point], proxied: list[Point], seconds: int) -> str:
    parts = panel(60, "Without failopen", direct, seconds) + panel(500, "With failopen", proxied, seconds)
    for place, (colour, label) in enumerate(OUTCOMES.values()):
        parts.append(f'<circle cx="{130 + 180 * place}" cy="301" r="5" fill="{colour}"/>')
        parts.append(text(140 + 180 * place, 305, label, "start"))
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 890 320" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="890" height="320" fill="#fff"/>', *parts, "</svg>\n"])
