#!/usr/bin/env python3
"""Draws docs/outage.svg from what `tests/cluster/run picture::` has left in target/outage.json."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SET_UPS = {
    "under-fail": "failurePolicy: Fail",
    "under-ignore": "failurePolicy: Ignore",
    "with-sidecar": "failopen, sidecar only",
    "with-standby": "failopen, sidecar and standby",
}
OUTCOMES = {
    "checked": ("#0072b2", "checked by the webhook"),
    "by rule": ("#009e73", "admitted by a rule, with a warning"),
    "silently": ("#e69f00", "admitted silently"),
    "failed": ("#d0021b", "failed"),
}
WIDTH, HEIGHT, TOP = 195, 130, 44
BAR_SECONDS = 5
HIGHEST_RATE = 25


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {more}>{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def y(rate: float) -> float:
    return TOP + HEIGHT * (1 - rate / HIGHEST_RATE)


def panel(left: int, title: str, writes: dict[str, list[int]], hang: list[int], end: int) -> list[str]:
    def x(second: float) -> float:
        return left + WIDTH * second / end

    parts = [
        box(x(hang[0]), TOP, x(hang[1]) - x(hang[0]), HEIGHT, "#eee"),
        text(left + WIDTH / 2, TOP - 14, title, more='font-weight="bold"'),
        text(x(sum(hang) / 2), TOP + 15, "webhook hangs", more='fill="#666"'),
        f'<path d="M{left} {y(0)}h{WIDTH}" stroke="#999"/>',
        *(text(x(second), y(0) + 16, f"{second} s") for second in hang),
    ]
    for start in range(0, end, BAR_SECONDS):
        below = 0.0
        for outcome, (colour, _) in OUTCOMES.items():
            rate = sum(start <= second < start + BAR_SECONDS for second in writes.get(outcome, [])) / BAR_SECONDS
            if rate:
                parts.append(box(x(start), y(below + rate), x(BAR_SECONDS) - left - 1, y(0) - y(rate), colour))
            below += rate
    return parts


def main() -> None:
    data = json.loads((ROOT / "target/outage.json").read_text())
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 230" font-family="sans-serif" font-size="12">',
        box(0, 0, 900, 230, "#fff"),
        text(-y(HIGHEST_RATE / 2), 16, "writes a second", more='transform="rotate(-90)"'),
        *(text(42, y(rate) + 4, str(rate), "end") for rate in (0, 10, 20)),
    ]
    for place, (name, title) in enumerate(SET_UPS.items()):
        parts += panel(48 + 213 * place, title, data["writes"][name], data["hang"], data["end"])
    for left, (colour, label) in zip((120, 320, 580, 740), OUTCOMES.values(), strict=True):
        parts += [box(left, 206, 11, 11, colour), text(left + 16, 216, label, "start")]
    (ROOT / "docs/outage.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
