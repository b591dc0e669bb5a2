"""Draws docs/h100.png from the tables of docs/benchmarks.md, and what `kernels.py` has timed."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

from harness import Timing

DOCS = Path(__file__).parents[1] / "docs"
# Each panel's bars, by their label and the first three cells of their row in the manual.
PANELS = {
    "Gradient clipping": {
        "GPT-2 XL, bf16": ("Clip", "gpt2-xl", "bf16"),
        "GPT-2 XL, fp32": ("Clip", "gpt2-xl", "fp32"),
        "Qwen3-30B-A3B,\none of 8 ranks, bf16": ("Clip", "moe-ep8", "bf16"),
        "3,000 tensors, bf16": ("Clip", "moe-fine", "bf16"),
    },
    "Clipping and AdamW": {
        "GPT-2 XL, fp32": ("Clip and AdamW", "gpt2-xl", "fp32"),
        "GPT-2 XL, bf16,\ncompact state": ("Clip and AdamW", "gpt2-xl", "bf16, compact state"),
        "3,000 tensors, fp32": ("Clip and AdamW", "moe-fine", "fp32"),
    },
    "Clipping and Muon": {
        "384 expert\nmatrices": ("Clip and Muon", "experts", "bf16"),
        "GPT-2 XL": ("Clip and Muon", "gpt2-xl", "bf16"),
        "16 matrices of\nan 8B model": ("Clip and Muon", "dense-8b", "bf16"),
    },
}


def published_rows() -> dict[tuple[str, ...], dict[str, str]]:
    """Returns the manual's rows that have a time of PyTorch's, by their first three cells."""
    rows = {}
    for table in re.findall(r"(?:^\|.*\n)+", (DOCS / "benchmarks.md").read_text(), re.MULTILINE):
        titles, _, *lines = (
            [cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        if "PyTorch, ms" in titles:
            named = {tuple(cells[:3]): dict(zip(titles, cells, strict=True)) for cells in lines}
            rows |= {key: row for key, row in named.items() if row["PyTorch, ms"]}
    return rows


def draw_h100(path: Path) -> None:
    rows, figure = published_rows(), Figure(figsize=(11, 3.3), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for name, column, shift, color in [
            ("paddle_moe", "Ours, ms", -0.2, "C0"),
            ("PyTorch 2.11", "PyTorch, ms", 0.2, "silver"),
        ]:
            times = [rows[key][column] for key in bars.values()]
            places = [index + shift for index in range(len(bars))]
            drawn = axes.barh(places, list(map(float, times)), 0.38, color=color, label=name)
            axes.bar_label(drawn, times, padding=3, fontsize="small")
        axes.set_yticks(range(len(bars)), bars, fontsize="small")
        axes.set(title=title, xticks=[], xmargin=0.18)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle("Milliseconds for one call on an NVIDIA H100 (shorter is faster)")
    figure.savefig(path, dpi=100)


def draw_times(results: dict[str, dict[str, Timing]], path: Path) -> None:
    """Draws a panel for each case, with a bar for each contender."""
    figure = Figure(figsize=(2 * len(results), 2.8), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (title, timings) in zip(panels, results.items(), strict=True):
        names = [name for name in ("floor", "ours", "pytorch", "paddle") if name in timings]
        colors = ["C0" if name == "ours" else "silver" for name in names]
        bars = axes.bar(names, [timings[name].seconds * 1e3 for name in names], color=colors)
        axes.bar_label(bars, fmt="%.0f", fontsize="small")
        axes.set(title=title, yticks=[], ymargin=0.12)
        axes.tick_params(labelsize=8)
    panels[0].set_ylabel("milliseconds")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=DOCS / "h100.png")
    draw_h100(parser.parse_args().chart)
