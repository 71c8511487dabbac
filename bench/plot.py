"""Draws bandwidth and latency against message size, on logarithmic axes, as SVG."""

from __future__ import annotations

import math

Series = dict[str, list[tuple[int, float]]]
"""Points of (message size, value) for each line's name."""

COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#777777")
WIDTH, HEIGHT = 380, 260
LEFT, TOP, GAP, LABEL = 60, 40, 80, 60


def size_label(size: int) -> str:
    """8 B, 4 KiB, 1 MiB."""
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    """A label."""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{words}</text>'


def panel(left: int, title: str, series: Series, colours: dict[str, str]) -> list[str]:
    """One chart."""
    sizes = sorted({size for points in series.values() for size, _ in points})
    values = [value for points in series.values() for _, value in points]
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1

    def x(size: int) -> float:
        return left + WIDTH * math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0])

    def y(value: float) -> float:
        return TOP + HEIGHT * (high - math.log10(value)) / (high - low)

    parts = [text(left + WIDTH / 2, TOP - 16, title, more='font-size="14" font-weight="bold"')]
    for value in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{left} {y(value):.1f}h{WIDTH}" stroke="#ddd"/>')
        parts.append(text(left - 8, y(value) + 4, f"{value:,g}", "end"))
    labelled = -math.inf
    for size in sizes:
        parts.append(f'<path d="M{x(size):.1f} {TOP}v{HEIGHT}" stroke="#eee"/>')
        if x(size) >= labelled + LABEL:
            labelled = x(size)
            parts.append(text(labelled, TOP + HEIGHT + 18, size_label(size)))
    for name, points in series.items():
        places = [(f"{x(size):.1f}", f"{y(value):.1f}") for size, value in points]
        line = " ".join(f"{a},{b}" for a, b in places)
        colour = colours[name]
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in places]
    return parts


def draw(bandwidth: Series, latency: Series) -> str:
    """Both charts side by side, over one legend."""
    colours = dict(zip(bandwidth | latency, COLOURS, strict=False))
    width, height = LEFT + 2 * WIDTH + GAP + 30, TOP + HEIGHT + 62
    style = f'viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {style} font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        *panel(LEFT, "Bandwidth, MB/s (higher is better)", bandwidth, colours),
        *panel(LEFT + WIDTH + GAP, "Half a round trip, µs (lower is better)", latency, colours),
    ]
    for place, (name, colour) in enumerate(colours.items()):
        x, y = LEFT + place * 215, height - 18
        parts.append(f'<path d="M{x} {y - 4}h22" stroke="{colour}" stroke-width="3"/>')
        parts.append(text(x + 28, y, name, "start"))
    return "\n".join([*parts, "</svg>", ""])
