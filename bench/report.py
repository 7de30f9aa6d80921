"""Print the results of race.py as the tables of docs/performance.md, and draw its chart."""

from __future__ import annotations

import argparse
import json
from html import escape
from pathlib import Path
from statistics import geometric_mean

Rows = dict[str, dict[str, dict[str, float]]]

ENGINES = {"tenfuse": "tenfuse", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
CASES = {
    "bert:b1s128": "BERT-base, 128 tokens",
    "gpt2:decode256": "DistilGPT2, one token after 256",
    "gpt2:prefill64": "DistilGPT2, 64 tokens",
    "minilm:b1s16": "MiniLM-L6, 16 tokens",
    "minilm:b1s128": "MiniLM-L6, 128 tokens",
    "minilm:b8s128": "MiniLM-L6, 8 × 128 tokens",
    "mobilenet:b1": "MobileNetV3-large",
    "resnet50:b1": "ResNet-50",
    "resnet50:b8": "ResNet-50, batch 8",
    "smollm:decode256": "SmolLM2-135M, one token after 256",
    "smollm:prefill64": "SmolLM2-135M, 64 tokens",
    "ssd:b1": "SSD300 on VGG-16",
    "unet:t981": "A small diffusion UNet, 32 × 32",
    "vit:b1": "ViT-base",
    "whisper_encoder:b1": "Whisper-tiny encoder",
}


def columns(rows: Rows, figure: str, title: str, digits: int) -> list[list[str]]:
    """A column for each engine, of which the first has the title, and one of ratios."""
    made = []
    for engine, name in ENGINES.items():
        cells = [f"{r[engine][figure]:.{digits}f}" if engine in r else "" for r in rows.values()]
        made.append([title if engine == "tenfuse" else name, *cells, ""])
    return [*made, ratios(rows, figure, "Ratio")]


def ratios(rows: Rows, figure: str, title: str) -> list[str]:
    """A column of the lead on each case, and then their geometric mean."""
    leads = [row["lead"][figure] for row in rows.values()]
    return [title, *(f"{lead:.2f}" for lead in [*leads, geometric_mean(leads)])]


def table(rows: Rows, figures: list[list[str]]) -> str:
    """Markdown for some columns, beside the names of the cases."""
    names = ["Model", *(CASES.get(case, case) for case in rows), "Geometric mean"]
    lines = ["| " + " | ".join(cells) + " |" for cells in zip(names, *figures, strict=True)]
    return "\n".join([lines[0], "|---|" + "--:|" * len(figures), *lines[1:], ""])


def chart(rows: Rows) -> str:
    """An SVG with a bar for the lead on each case, and a line where there is none."""
    leads = sorted((row["lead"]["median_ms"], CASES.get(case, case)) for case, row in rows.items())
    left, width, height = 240, 400, 22 * len(leads) + 56
    unit = width / max(leads[-1][0], 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + width + 60}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">'
        "Speed as a multiple of the faster of ONNX Runtime and OpenVINO</text>",
    ]
    for position, (lead, name) in enumerate(reversed(leads)):
        y, end = 32 + 22 * position, left + lead * unit
        colour = "#2f6fb0" if lead >= 1 else "#c0502f"
        parts += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{y}" width="{end - left:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{max(end, left + unit) + 5:.0f}" y="{y + 13}">{lead:.2f}</text>',
        ]
    level = f"{left + unit:.0f}"
    parts += [
        f'<path d="M{level} 28V{height - 22}" stroke="black" stroke-dasharray="3 3"/>',
        f'<text x="{level}" y="{height - 8}" text-anchor="middle">as fast</text>',
    ]
    return "\n".join([*parts, "</svg>", ""])


def main() -> None:
    """Print the tables, and write the chart."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", type=Path, help="the results on all threads")
    parser.add_argument("single", type=Path, help="those on one thread")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    rows, single = (json.loads(path.read_text()) for path in (args.race, args.single))
    calls = columns(rows, "median_ms", "tenfuse", 1)
    print(table(rows, [*calls, ratios(single, "median_ms", "Ratio on one thread")]))
    starts = columns(rows, "first_result_ms", "First result, ms", 0)
    print(table(rows, [*starts, *columns(rows, "peak_rss_mib", "Peak MiB", 0)]))
    args.chart.write_text(chart(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
