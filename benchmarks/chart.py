"""One SVG of the ratios: a panel for each measure, a bar for each workload."""

from xml.sax.saxutils import escape

from report import Results, ratios
from workloads import WORKLOADS

_LABEL_WIDTH, _PANEL_WIDTH, _BAR_SPACE = 130, 190, 135
_TOP, _ROW_HEIGHT, _BAR_HEIGHT = 52, 26, 16


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'


def _panel(left: int, title: str, peer: str, values: dict[str, float]) -> list[str]:
    unit = _BAR_SPACE / max([1.0, *values.values()])
    bottom = _TOP + _ROW_HEIGHT * len(WORKLOADS)
    parts = [
        _text(left, 20, title, 'font-weight="bold"'),
        _text(left, 37, f"{peer} = 1", 'fill="#666"'),
        f'<path d="M{left + unit:.1f} {_TOP - 6}V{bottom}" stroke="#bbb" stroke-dasharray="3"/>',
    ]
    for row, workload in enumerate(WORKLOADS):
        top = _TOP + _ROW_HEIGHT * row
        if (ratio := values.get(workload)) is None:
            parts.append(_text(left, top + 12, "not measured", 'fill="#666"'))
            continue
        color = "#2a78b5" if ratio <= 1 else "#d9822b"
        size = f'width="{ratio * unit:.1f}" height="{_BAR_HEIGHT}"'
        parts.append(f'<rect x="{left}" y="{top}" {size} fill="{color}"/>')
        parts.append(_text(left + max(ratio, 1) * unit + 5, top + 12, f"{ratio:.2f}"))
    return parts


def svg(results: Results) -> str:
    panels = [
        ("Time to generate", "onnxblock", ratios(results, "generate", "ort", "onnxblock")),
        ("Step time, ort", "onnxblock", ratios(results, "step", "ort", "onnxblock")),
        (
            "Peak memory, ort",
            "onnxblock",
            ratios(results, "step", "ort", "onnxblock", "peak_bytes"),
        ),
        ("Step time, standard", "PyTorch eager", ratios(results, "step", "standard", "pytorch")),
    ]
    width = _LABEL_WIDTH + _PANEL_WIDTH * len(panels)
    height = _TOP + _ROW_HEIGHT * len(WORKLOADS) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="12" fill="#222">',
        "<title>onnxgrad against onnxblock and PyTorch; shorter bars are better</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(8, 37, "Shorter is better", 'fill="#666"'),
    ]
    for row, workload in enumerate(WORKLOADS.values()):
        parts.append(_text(8, _TOP + _ROW_HEIGHT * row + 12, workload.title))
    for index, panel in enumerate(panels):
        parts += _panel(_LABEL_WIDTH + _PANEL_WIDTH * index, *panel)
    return "\n".join([*parts, "</svg>", ""])
