"""The README's chart."""

import math

from .peers import PEERS

LEFT, WIDTH, ROW = 250, 420, 26


def draw(round_trips):
    """Bars on a logarithmic scale, from 0.1 ms to 200 ms."""
    rows = sorted(round_trips.items(), key=lambda pair: pair[1])
    parts = ['<text x="10" y="20" font-weight="bold">One run of /bin/true, median, logarithmic scale</text>']
    for index, (name, took) in enumerate(rows):
        top, length = 36 + index * ROW, WIDTH * math.log10(took / 1e-4) / math.log10(2000)
        label = name + " (no sandbox)" * (name in PEERS and not PEERS[name].isolates)
        colour = "#999" if name in PEERS else "#1769aa"
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="18" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6:.0f}" y="{top + 14}">{took * 1000:.3g} ms</text>',
        ]
    size = f'width="{LEFT + WIDTH + 50}" height="{44 + len(rows) * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])
