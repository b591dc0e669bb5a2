"""How the ranks' reports of what they have written become one manifest, on the first rank."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from paddle_moe.checkpoint import manifest, random_state
from paddle_moe.checkpoint.pieces import Table, checksum
from paddle_moe.layout.grid import Grid

_BY_LABEL = ("optimizers", "schedulers", "state", "settings", "adjustable")


def merge(reports: Iterable[Any], grid: Grid) -> tuple[manifest.Manifest, dict[str, Table]]:
    """Takes them in the order of the ranks. Their files are numbered on from 1."""
    variants: dict[str, dict[str, list[Any]]] = {field: defaultdict(list) for field in _BY_LABEL}
    kinds: dict[str, tuple[str, list[int]]] = {}
    rows: dict[str, list[Table]] = defaultdict(list)
    ties: dict[frozenset[str], list[str]] = {}
    orders, streams, first_files = dict[str, int](), [], [1]
    for rank, report in enumerate(reports):
        for field, label, value in ((f, *item) for f in _BY_LABEL for item in report[f].items()):
            known = variants[field][label]
            if (same := next((each for each in known if each["value"] == value), None)) is None:
                known.append(same := {"ranks": [], "value": value})
            same["ranks"].append(rank)
        for key, (dtype, shape, listed) in report["tensors"].items():
            if kinds.setdefault(key, (dtype, list(shape))) != (dtype, list(shape)):
                raise _conflict(key, rank)
            rows[key].append(own := np.array(listed, np.int64).reshape(-1, 2 * len(shape) + 2))
            own[:, -1] += first_files[-1]
        first_files.append(first_files[-1] + report["files"])
        ties = {frozenset(names): names for names in report["tied"]} | ties
        orders |= report["unknown_orders"]
        streams.append(report["random"])
    content: manifest.Manifest = {"tied": sorted(ties.values()), "state": variants["state"]}
    for field in ("optimizers", "schedulers"):
        content[field] = {label: _only(label, each) for label, each in variants[field].items()}
    for field in ("settings", "adjustable"):
        content[field] = {k: [e["value"] for e in each] for k, each in variants[field].items()}
    tables = {
        key: _table(key, kinds[key][1], np.concatenate(rows.pop(key)), first_files) for key in kinds
    }
    content["tensors"] = {
        key: {"dtype": dtype, "shape": shape, "crc32": checksum(tables[key])}
        for key, (dtype, shape) in kinds.items()
    }
    return content | {
        "unknown_orders": orders,
        "random": random_state.pattern(streams, grid),
    }, tables


def _only(label: str, variants: list[Any]) -> Any:
    first, *others = variants
    if others:
        raise ValueError(
            f"The {label} is {first['value']} on rank {first['ranks'][0]}, but "
            f"{others[0]['value']} on rank {others[0]['ranks'][0]}. Pass the same kind on all."
        )
    return first["value"]


def _table(key: str, shape: list[int], rows: Table, first_files: list[int]) -> Table:
    """Stages that share a weight have each written it."""
    ndim = len(shape)
    rows = rows[np.sort(np.unique(rows[:, :-1], axis=0, return_index=True)[1])]
    if len({tuple(start) for start in rows[:, :ndim].tolist()}) < len(rows):
        raise _conflict(key, bisect(first_files, rows[-1, -1]) - 1)
    if rows[:, ndim:-2].prod(1).sum() != prod(shape):
        raise ValueError(
            f"The ranks' parts of '{key}' do not make up the whole. Shard it over one layout, and "
            "step a split weight on all of its ranks."
        )
    return rows


def _conflict(key: str, rank: int) -> ValueError:
    return ValueError(
        f"Two ranks hold different values for '{key}', one of them rank {rank}. Give each pipeline "
        "stage's layers names of their own. State that is cut in another way than its weight needs "
        "checkpoint_axes on its optimizer."
    )
