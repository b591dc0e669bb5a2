"""Draws the records of train.py."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from run_log import Record


def draw(records: list[Record], limit: float, path: Path) -> None:
    steps = [record["step"] for record in records]
    has_experts = "tokens_per_expert" in records[0]
    figure = Figure(figsize=(11, 3.6 * (1 + has_experts)), layout="constrained")
    loss, norms, *load = figure.subplots(1 + has_experts, 2).flat
    loss.plot(steps, np.array([record["loss"] for record in records], float))
    if held_out := [
        (each["step"], each["held_out_loss"]) for each in records if "held_out_loss" in each
    ]:
        loss.plot(*np.array(held_out, float).T, "o", label="held out")
        loss.legend()
    loss.set(title="Loss", xlabel="step")
    norms.plot(steps, np.array([record["norm"] for record in records], float), "k", label="all")
    for label in records[0]["norms"]:
        values = np.array([record["norms"][label] for record in records], float)
        if (values > 0).any():
            norms.plot(steps, values, label=label, linewidth=1)
    limits = np.array([record.get("limit", limit) for record in records], float)
    norms.plot(steps, limits, color="grey", linestyle="--", label="max norm")
    norms.set(title="Gradient norm before clipping", xlabel="step", yscale="log")
    norms.legend(ncols=3, fontsize="small")
    if has_experts:
        counts = np.array([np.sum(record["tokens_per_expert"], axis=0) for record in records])
        load[0].stackplot(steps, (counts / counts.sum(1, keepdims=True)).T)
        load[0].set(title="Each expert's share of the tokens", xlabel="step", ylim=(0, 1))
        draw_expert_norms([each for each in records if "expert_norms" in each], load[1])
    figure.savefig(path, dpi=110)


def draw_expert_norms(records: list[Record], axes: Axes) -> None:
    norms = np.array([record["expert_norms"] for record in records], float)
    if not (norms > 0).any():
        return
    layers, experts = norms.shape[1:]
    extent = (records[0]["step"] - 0.5, records[-1]["step"] + 0.5, layers, 0)
    options = {"norm": "log", "aspect": "auto", "interpolation": "nearest", "extent": extent}
    axes.figure.colorbar(axes.imshow(norms.reshape(len(records), -1).T, **options))
    axes.set(
        title="Each expert's gradient norm", xlabel="step", ylabel=f"layer, of {experts} experts"
    )
    axes.set_yticks(np.arange(layers) + 0.5, map(str, range(layers)))
