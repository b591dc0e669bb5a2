"""How all ranks' lists of what they hold become one manifest.

The first rank that holds a piece writes it. So nothing rests on a guess of how a wrapper has dealt
out the optimizer's state.
"""

from collections import defaultdict
from typing import Any

from paddle_moe.checkpoint import manifest

Reports = list[tuple[list[int], Any]]  # each distinct one, after the ranks that give it


def writers(piece_names: Reports) -> dict[str, int]:
    return {name: ranks[0] for ranks, names in reversed(piece_names) for name in names}


def merge(reports: Reports, files: dict[str, str]) -> tuple[manifest.Manifest, list[str]]:
    """Takes each piece's file. Also returns the tensors whose copies differ."""
    tensors, differing = _tensors(reports, files)
    state = {
        label: [{"ranks": sorted(ranks), "value": value} for ranks, value in variants]
        for label, variants in _variants(reports, "state").items()
    }
    ties = {frozenset(names): names for _, each in reversed(reports) for names in each["tied"]}
    content: manifest.Manifest = {"tied": sorted(ties.values()), "state": state}
    for field in ("optimizers", "schedulers"):
        content[field] = {}
        for label, ((ranks, kind), *others) in _variants(reports, field).items():
            if others:
                raise ValueError(
                    f"The {label} is {kind} on rank {ranks[0]}, but {others[0][1]} on rank "
                    f"{others[0][0][0]}. Pass the same kind on every rank."
                )
            content[field][label] = kind
    for field in ("settings", "adjustable"):
        found = _variants(reports, field).items()
        content[field] = {label: [value for _, value in variants] for label, variants in found}
    return content | {"tensors": tensors}, differing


def _variants(reports: Reports, field: str) -> dict[str, Reports]:
    found: dict[str, Reports] = defaultdict(list)
    for ranks, report in reports:
        for label, value in report[field].items():
            if same := [earlier for earlier, known in found[label] if known == value]:
                same[0].extend(ranks)
            else:
                found[label].append((list(ranks), value))
    return found


def _tensors(reports: Reports, files: dict[str, str]) -> tuple[dict[str, Any], list[str]]:
    tensors: dict[str, Any] = {}
    first: dict[str, tuple[int, Any, int]] = {}  # by name: a rank, its piece, its set of copies
    differing: dict[str, None] = {}
    for (rank, *_), report in reports:
        local = {f"model/{name}" for name in report["local"]}
        for key, entry in report["tensors"].items():
            merged, copies = tensors.setdefault(key, entry | {"pieces": []}), report["copies"][key]
            is_alike = (entry["dtype"], entry["shape"]) == (merged["dtype"], merged["shape"])
            for piece in entry["pieces"]:
                if (name := piece["name"]) not in first:
                    first[name] = rank, piece, copies
                    merged["pieces"].append({"file": files[name], **piece})
                _, known, known_copies = first[name]
                if not is_alike or (piece != known and copies != known_copies):
                    raise ValueError(
                        f"Two ranks hold different values for '{key}', one of them rank {rank}. "
                        "Give each pipeline stage's layers names of their own. State that is cut "
                        "in another way than its weight needs checkpoint_axes on its optimizer."
                    )
                if piece != known and key not in local:
                    differing[key] = None
    for key, entry in tensors.items():
        if not manifest.is_whole(key, entry):
            raise ValueError(
                f"The ranks' parts of '{key}' do not make up the whole. Shard it over one layout, "
                "and step a split weight on all of its ranks."
            )
    return tensors, list(differing)
