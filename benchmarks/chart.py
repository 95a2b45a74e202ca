"""A bar chart of ratios, as SVG."""

from html import escape

WIDTH, LEFT, RIGHT, TOP, ROW = 640, 140, 60, 44, 30


def bars(title, ratios):
    """Longest first, with a line at 1."""
    unit, bottom = (WIDTH - LEFT - RIGHT) / max(1, *ratios.values()), TOP + ROW * len(ratios)
    parts = [f'<text x="{LEFT}" y="26" font-weight="600">{escape(title)}</text>']
    for place, name in enumerate(sorted(ratios, key=ratios.get, reverse=True)):
        y, length = TOP + ROW * place, ratios[name] * unit
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="22" fill="#4c8dd6"/>',
            f'<text x="{LEFT + max(length, unit) + 6:.1f}" y="{y + 16}">{ratios[name]:.1f}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + unit:.1f} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{LEFT + unit:.1f}" y="{bottom + 16}" text-anchor="middle">1</text>',
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="14" fill="#222">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
