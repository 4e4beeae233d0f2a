"""A bar chart of speed-ups, as SVG."""

import statistics

WIDTH, LABELS, LONGEST_BAR, ROW = 560, 160, 350, 20
AHEAD, BEHIND = "#3b78b5", "#c2562f"


def bars(caption, groups):
    """`groups` has, under each title, each model's speed-up. A line marks 1."""
    scale = LONGEST_BAR / max(1, *(x for group in groups.values() for x in group.values()))
    parts, y = [_text(10, ROW, caption, 'font-weight="bold"')], ROW
    for title, speedups in groups.items():
        y += ROW * 3 // 2
        mean, top = statistics.geometric_mean(speedups.values()), y + 5
        parts.append(_text(10, y, f"{title}: mean {mean:.2f}", 'font-style="italic"'))
        for name, speedup in speedups.items():
            y += ROW
            length, colour = round(speedup * scale), AHEAD if speedup >= 1 else BEHIND
            parts += [
                _text(LABELS - 8, y, name, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>',
                _text(LABELS + max(length, scale) + 6, y, f"{speedup:.2f}"),
            ]
        parts.append(f'<path d="M{LABELS + scale:.0f} {top}V{y + 6}" stroke="#000"/>')
    size = f'width="{WIDTH}" height="{y + ROW}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{words}</text>'
