"""Draw accuracy against size as an SVG.

    python benchmarks/size_chart.py OUT.svg TITLE Y_LABEL calib=12.1:0.9,15.5:0.3 PEER=23:0.65 ...

Each series is NAME=MB:ERROR,... The first is drawn as a line, and the others as named points. The error's axis is
logarithmic, since each bit divides it by about four.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

Points = Sequence[tuple[float, float]]

WIDTH, HEIGHT = 560, 320
LEFT, RIGHT, TOP, BOTTOM = 64, 110, 34, 44
LETTER, LINE = 6, 12
OURS, THEIRS, RULE = "#0b62c4", "#b34700", "#ddd"


def draw(path: Path, title: str, y_label: str, series: Mapping[str, Points]) -> None:
    sizes, errors = zip(*(point for points in series.values() for point in points), strict=True)
    x_ticks, y_ticks = _even_ticks(min(sizes), max(sizes)), _log_ticks(min(errors), max(errors))

    def x(size: float) -> int:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (size - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]))

    def y(error: float) -> int:
        return round(TOP + (HEIGHT - TOP - BOTTOM) * math.log(y_ticks[-1] / error) / math.log(y_ticks[-1] / y_ticks[0]))

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>', _text(LEFT, 20, title, 'font-weight="bold"')]
    for tick in y_ticks:
        parts.append(f'<path d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}" stroke="{RULE}"/>')
        parts.append(_text(LEFT - 6, y(tick) + 4, f"{tick:g}", 'text-anchor="end"'))
    parts += [_text(x(tick), HEIGHT - BOTTOM + 16, f"{tick:g}", 'text-anchor="middle"') for tick in x_ticks]
    parts.append(_text((LEFT + WIDTH - RIGHT) // 2, HEIGHT - 8, "Size on disk, MB", 'text-anchor="middle"'))
    parts.append(_text(-HEIGHT // 2, 16, y_label, 'text-anchor="middle" transform="rotate(-90)"'))
    labels = [(x(size) - 4, y(error) + 4, 8) for size, error in zip(sizes, errors, strict=True)]
    for index, (name, points) in enumerate(series.items()):
        places, colour = [(x(size), y(error)) for size, error in sorted(points)], THEIRS if index else OURS
        if not index:
            line = " ".join(f"{across},{down}" for across, down in places)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{across}" cy="{down}" r="4" fill="{colour}"/>' for across, down in places]
        for across, down in places if index else places[:1]:
            width = LETTER * len(name)
            spots = [(left, down + up) for up in (4, -6, 14) for left in (across + 8, across - 8 - width)]
            left, down = next((spot for spot in spots if _is_clear(*spot, width, labels)), spots[0])
            labels.append((left, down, width))
            parts.append(_text(left, down, name, f'fill="{colour}"'))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" role="img"'
    lines = [f'{head} font-family="sans-serif" font-size="12">', f"<title>{escape(title)}</title>", *parts, "</svg>\n"]
    path.write_text("\n".join(lines), encoding="utf-8")


def _is_clear(left: int, down: int, width: int, taken: Sequence[tuple[int, int, int]]) -> bool:
    return not any(left < at + wide and at < left + width and abs(down - level) < LINE for at, level, wide in taken)


def _text(across: int, down: int, words: str, attributes: str) -> str:
    return f'<text x="{across}" y="{down}" {attributes}>{escape(words)}</text>'


def _round_numbers(near: float) -> list[float]:
    return [digit * 10.0**power for power in range(math.floor(math.log10(near)) - 1, 9) for digit in (1, 2, 5)]


def _even_ticks(low: float, high: float) -> list[float]:
    step = next(one for one in _round_numbers(high / 100) if one * 8 >= high - low)
    return [step * count for count in range(math.ceil(low / step) - 1, math.ceil(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    numbers = _round_numbers(low)
    first, last = max(one for one in numbers if one < low), min(one for one in numbers if one > high)
    return [one for one in numbers if first <= one <= last]


def _points(text: str) -> Points:
    return [(float(size), float(error)) for size, error in (point.split(":") for point in text.split(","))]


if __name__ == "__main__":
    named = (word.rpartition("=") for word in sys.argv[4:])
    draw(Path(sys.argv[1]), *sys.argv[2:4], {name: _points(points) for name, _, points in named})
