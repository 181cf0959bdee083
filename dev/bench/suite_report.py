"""Turns the suite's results into the table within docs/benchmarks.md, and the chart beside it."""

from __future__ import annotations

from html import escape
from pathlib import Path

Results = dict[str, dict[str, float]]

BEGIN, END = "<!-- dev/bench/suite.py writes from here -->", "<!-- to here -->"
# A case's title, and llm.c's tokens a second with cuDNN and its best flags on an H100, where that is known.
SPEED_ROWS = {
    "d12": ("124M, -b 64 -d 524288", 561_000),
    "fp8": ("124M, -b 64 -d 524288 --fp8", None),
    "b4": ("124M, -b 4", 372_000),
    "d48": ("1558M, -b 16 -d 131072", 52_100),
    "llama": ("Llama 135M, -b 16 -d 65536", None),
    "small": ("124M, -b 1 -r 3 -w 0", None),
}
COLOURS = {"llmx": "#1b6ac9", "llm.c": "#8a8f98", "torch.compile": "#e08a1e"}


def cell(value: float | None, pattern: str, divisor: float = 1) -> str:
    return "" if value is None else pattern.format(value / divisor)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def tables(results: Results, setting: str) -> str:
    speeds = [
        [
            title,
            cell(got.get("speed"), "**{:,.1f}k**", 1000),
            cell(got.get("mib"), "{:.1f}", 1024),
            cell(got.get("rival speed"), "{:,.1f}k", 1000),
            cell(got.get("rival mib"), "{:.1f}", 1024),
            cell(llmc, "{:,.1f}k", 1000),
        ]
        for name, (title, llmc) in SPEED_ROWS.items()
        if (got := results.get(name))
    ]
    parts = [f"{setting}.", markdown(["Case", "llmx, tok/s", "GiB", "torch.compile", "GiB", "llm.c"], speeds)]
    if attention := results.get("attention"):
        ours, theirs = (cell(attention.get(key), "{:.2f} ms") for key in ("ms", "rival ms"))
        parts.append(markdown(["Attention, forward and backward", "llmx", "cuDNN"], [["64x12x1024x64", ours, theirs]]))
    return "\n\n".join(parts)


def chart(results: Results, setting: str) -> str:
    """Bars for the cases that have a baseline or stand beside one. 1558M has a scale of its own."""
    left, widest, y = 230, 420, 44
    shapes = [f'<text x="12" y="24" font-weight="bold">Training, tokens a second: {escape(setting)}</text>']
    fastest = max(got.get("speed", 0) for got in results.values())
    for name, (title, llmc) in SPEED_ROWS.items():
        got = results.get(name, {})
        if "speed" not in got or name == "small":
            continue
        full = got["speed"] * 1.25 if name == "d48" else fastest
        shapes.append(f'<text x="12" y="{y + 13}">{escape(title)}</text>')
        for who, speed in zip(COLOURS, (got["speed"], llmc, got.get("rival speed")), strict=True):
            if speed is None:
                continue
            width = round(widest * speed / full)
            shapes.append(f'<rect x="{left}" y="{y}" width="{width}" height="16" fill="{COLOURS[who]}"/>')
            note = " (own scale)" if name == "d48" and who == "llmx" else ""
            shapes.append(f'<text x="{left + width + 6}" y="{y + 13}">{speed / 1000:,.0f}k {who}{note}</text>')
            y += 19
        y += 12
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y}" '
            'font-family="sans-serif" font-size="13">',
            f'<rect width="760" height="{y}" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def write(results: Results, setting: str, docs: Path) -> str:
    page, text = docs / "benchmarks.md", tables(results, setting)
    before, _, rest = page.read_text().partition(BEGIN)
    page.write_text(f"{before}{BEGIN}\n{text}\n{END}{rest.partition(END)[2]}")
    (docs / "benchmarks.svg").write_text(chart(results, setting))
    return text
