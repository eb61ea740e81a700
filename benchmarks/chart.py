"""The gpu suite as bars: shardmesh and the best PyTorch peer, in multiples of a flat copy."""

import html

from common import Row

PEERS = ("torch", "graph", "compiled")
LEFT, TOP, STEP, UNIT, LONGEST = 270, 44, 34, 100, 4.0
OURS, THEIRS = "#2563eb", "#9ca3af"


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{html.escape(content)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="13" fill="{colour}"/>'


def draw(rows: list[Row]) -> str:
    """A bar that would be longer than `LONGEST` is cut short, and its label says so."""
    rows = [row for row in rows if PEERS[0] in row.beside]
    width, height = LEFT + LONGEST * UNIT + 80, TOP + STEP * len(rows) + 24
    parts = [bar(LEFT, 12, 13, OURS), text(LEFT + 18, 23, "shardmesh")]
    parts += [bar(LEFT + 110, 12, 13, THEIRS), text(LEFT + 128, 23, "best PyTorch peer")]
    for index, row in enumerate(rows):
        top = TOP + STEP * index
        parts.append(text(LEFT - 10, top + 18, row.case, "end"))
        best = min(row.beside[peer] for peer in PEERS if peer in row.beside)
        for y, value, colour in [(top, row.value, OURS), (top + 14, best, THEIRS)]:
            length = min(value, LONGEST) * UNIT
            label = f"{value:.2f}" + (" (cut)" if value > LONGEST else "")
            parts += [bar(LEFT, y, length, colour), text(LEFT + length + 5, y + 11, label)]
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{height - 24}" stroke="black"/>')
    parts.append(text(LEFT + UNIT, height - 9, "time of a flat copy", "middle"))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
