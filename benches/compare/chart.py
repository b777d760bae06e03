"""Twill's lead on each row as an SVG bar chart, in colours that suit light and dark pages."""

import math
import statistics
from collections.abc import Iterator
from html import escape

# Of one panel. They stand side by side.
WIDTH, LEFT, RIGHT, TOP, BOTTOM, PITCH, BAR = 440, 116, 50, 98, 30, 18, 12
INK, AHEAD, BEHIND = "#768390", "#2f81f7", "#d9762b"
STYLE = f"""text {{ font: 12px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: {INK} }}
.strong {{ font-weight: 600 }} .title {{ font-size: 15px; font-weight: 600 }}"""
TITLE = "Times ahead of the best other MPI library on each row"


def text(x: float, y: float, words: str, anchor: str = "start", kind: str = "plain") -> str:
    place = f'x="{x:.1f}" y="{y}" text-anchor="{anchor}"'
    return f'<text {place} class="{kind}">{escape(words)}</text>'


def panel(title: str, leads: dict[str, float], low: float, high: float) -> Iterator[str]:
    """The axis runs from 2 ** low to 2 ** high."""
    floor = TOP + PITCH * len(leads)

    def x(lead: float) -> float:
        return LEFT + (math.log2(lead) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    def rule(lead: float, opacity: float) -> str:
        path = f"M{x(lead):.1f} {TOP - 4}V{floor + 4}"
        return f'<path d="{path}" stroke="{INK}" stroke-opacity="{opacity}"/>'

    yield text(8, TOP - 30, title, kind="strong")
    yield text(8, TOP - 14, f"geometric mean {statistics.geometric_mean(leads.values()):.2f}×")
    for power in range(math.ceil(low), math.floor(high) + 1):
        yield rule(2**power, 0.2)
        yield text(
            x(2**power), floor + 20, f"{2**power:g}×", "middle", "plain" if power else "strong"
        )
    for index, (row, lead) in enumerate(leads.items()):
        top = TOP + PITCH * index + (PITCH - BAR) // 2
        start, end = sorted((x(1), x(lead)))
        yield text(LEFT - 6, top + BAR - 2, row, "end")
        yield (
            f'<rect x="{start:.1f}" y="{top}" width="{end - start:.1f}" height="{BAR}" '
            f'fill="{AHEAD if lead >= 1 else BEHIND}"/>'
        )
        yield text(end + 5, top + BAR - 2, f"{lead:.{2 if lead < 10 else 1}f}×", kind="strong")
    yield rule(1, 1)


def draw(panels: dict[str, dict[str, float]], processor: str) -> str:
    """The axis is logarithmic and bars start at 1, so twice as fast and half as fast look alike."""
    powers = [math.log2(lead) for leads in panels.values() for lead in leads.values()]
    low, high = min(0, *powers) - 0.1, max(1, *powers)
    width = WIDTH * max(2, len(panels))
    height = TOP + PITCH * max(map(len, panels.values())) + BOTTOM
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" '
        f'height="{height}" viewBox="0 0 {width} {height}">',
        f"<title>{TITLE}</title><style>{STYLE}</style>",
        text(8, 22, TITLE, kind="title"),
        text(8, 41, f"At 1× they are level. The scale is logarithmic. {processor}."),
    ]
    for index, (title, leads) in enumerate(panels.items()):
        drawn = panel(title, leads, low, high)
        parts += [f'<g transform="translate({WIDTH * index})">', *drawn, "</g>"]
    return "\n".join([*parts, "</svg>\n"])
