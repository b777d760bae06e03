"""Twill's lead on each row as an SVG bar chart, in colours that suit light and dark pages."""

import math
import statistics
from html import escape

WIDTH, LEFT, RIGHT, TOP, BOTTOM, PITCH, BAR = 720, 130, 56, 62, 30, 20, 13
INK, AHEAD, BEHIND = "#768390", "#2f81f7", "#d9762b"
STYLE = f"""text {{ font: 12px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: {INK} }}
.strong {{ font-weight: 600 }} .title {{ font-size: 15px; font-weight: 600 }}"""


def draw(leads: dict[str, float]) -> str:
    """The axis is logarithmic and bars start at 1, so twice as fast and half as fast look alike."""
    low = min(0.0, math.log2(min(leads.values()))) - 0.1
    high = max(1.0, math.log2(max(leads.values())))
    floor = TOP + PITCH * len(leads)

    def x(lead: float) -> float:
        return LEFT + (math.log2(lead) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    def text(x: float, y: float, words: str, anchor: str = "start", kind: str = "plain") -> str:
        place = f'x="{x:.1f}" y="{y}" text-anchor="{anchor}"'
        return f'<text {place} class="{kind}">{escape(words)}</text>'

    def rule(lead: float, opacity: float) -> str:
        path = f"M{x(lead):.1f} {TOP - 4}V{floor + 4}"
        return f'<path d="{path}" stroke="{INK}" stroke-opacity="{opacity}"/>'

    title = "Times ahead of the best other MPI library on each row"
    mean = statistics.geometric_mean(leads.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" '
        f'height="{floor + BOTTOM}" viewBox="0 0 {WIDTH} {floor + BOTTOM}">',
        f"<title>{title}</title><style>{STYLE}</style>",
        text(8, 22, title, kind="title"),
        text(8, 41, f"Geometric mean {mean:.2f}×. At 1× they are level. The scale is logarithmic."),
    ]
    for power in range(math.ceil(low), math.floor(high) + 1):
        parts.append(rule(2**power, 0.2))
        kind = "plain" if power else "strong"
        parts.append(text(x(2**power), floor + 20, f"{2**power:g}×", "middle", kind))
    for index, (row, lead) in enumerate(leads.items()):
        top = TOP + PITCH * index + (PITCH - BAR) // 2
        start, end = sorted((x(1), x(lead)))
        parts += [
            text(LEFT - 6, top + BAR - 2, row, "end"),
            f'<rect x="{start:.1f}" y="{top}" width="{end - start:.1f}" height="{BAR}" '
            f'fill="{AHEAD if lead >= 1 else BEHIND}"/>',
            text(end + 5, top + BAR - 2, f"{lead:.{2 if lead < 10 else 1}f}×", kind="strong"),
        ]
    return "\n".join([*parts, rule(1, 1), "</svg>\n"])
