"""Times one rank's bookkeeping in a save and a load of Qwen3-30B-A3B, on a simulated ZeRO world.

It runs the package's own code on the model's shapes, with tensors that have no memory. The
collectives are replaced by parsing what they would deliver.
"""

import json
import tempfile
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np

import harness
from harness import Call, Table, megabytes, milliseconds
from paddle_moe.checkpoint import manifest, pieces
from paddle_moe.checkpoint.optimizers import LocalTensor
from paddle_moe.checkpoint.save_plan import SaveItem, assign_writers, claims_of
from paddle_moe.checkpoint.writing import merge_reports
from paddle_moe.files import tensor_files
from paddle_moe.layout.grid import Grid
from paddle_moe.layout.shard import Shard
from paddle_moe.reduce.buckets import ELEMENTS

EP, FIELDS, NO_VALUES = 8, ("master", "moment1", "moment2"), np.empty(0, np.float32)
BLOCK = {
    "q": (2048, 4096),
    "k": (2048, 512),
    "v": (2048, 512),
    "o": (4096, 2048),
    "router": (2048, 128),
}
BLOCK |= {"norm1": (2048,), "norm2": (2048,), "q_norm": (128,), "k_norm": (128,)}
BLOCK |= {"w1": (128, 2048, 1536), "w2": (128, 768, 2048)}


def shapes_of(layers: int) -> dict[str, tuple[int, ...]]:
    blocks = {f"{n}.{name}": shape for n in range(layers) for name, shape in BLOCK.items()}
    return {"embedding": (151936, 2048), **blocks, "norm": (2048,), "head": (151936, 2048)}


def slices(sizes: dict[str, int], rank: int, ranks: int) -> Iterator[tuple[str, range]]:
    """A rank's even part of each bucket."""
    bucket: dict[str, int] = {}
    for index, (name, size) in enumerate(sizes.items()):
        bucket[name] = size
        if (total := sum(bucket.values())) >= ELEMENTS or index == len(sizes) - 1:
            start, stop = rank * total // ranks, (rank + 1) * total // ranks
            for each, length in bucket.items():
                if span := range(max(start, 0), min(stop, length)):
                    yield each, span
                start, stop = start - length, stop - length
            bucket = {}


def entries_of(rank: int, world: int, layers: int) -> list[SaveItem]:
    found, own = [], [(rank % EP * 128 // EP, (rank % EP + 1) * 128 // EP)]
    for is_expert, index, ranks in ((False, rank, world), (True, rank // EP, world // EP)):
        wholes = {
            n: Shard.everything(s)
            for n, s in shapes_of(layers).items()
            if (len(s) == 3) == is_expert
        }
        shards = {name: each.cut(0, own) if is_expert else each for name, each in wholes.items()}
        axis = "expert_replicas" if is_expert else "stage"
        for name, shard in shards.items():
            parts = [(shard, list(shard.shape))]
            found.append(
                SaveItem(f"model/{name}", NO_VALUES, shard.whole_shape, parts, is_expert, axis)
            )
        for name, span in slices({n: prod(s.shape) for n, s in shards.items()}, index, ranks):
            shard = shards[name]
            for field in FIELDS:
                parts = list(LocalTensor(NO_VALUES, shard, True, span, shard.shape).parts())
                found.append(
                    SaveItem(
                        f"optimizer/{name}/{field}", NO_VALUES, shard.whole_shape, parts, is_expert
                    )
                )
    return found


def report_of(rank: int, grid: Grid, layers: int) -> str:
    entries, chosen = entries_of(rank, len(grid.places), layers), dict[str, int]()
    for axis in ("stage", "expert_replicas"):
        own, ranks = [each for each in entries if each.shared_over == axis], grid.peers(axis, rank)
        claims = claims_of(own, {each.key: "float32 (2048,) 1234567890" for each in own})
        digests = [json.dumps([len(json.dumps(each)), "0" * 32]).encode() for each in claims]
        heard = [
            [([r for r in ranks if bytes(digest)], each)]
            for digest, each in zip(digests, claims, strict=True)
        ]
        chosen |= assign_writers(own, heard, set(), [])
    tensors = {}
    for entry in (each for each in entries if chosen.get(each.key, rank) == rank):
        blocks = (b for shard, _ in entry.parts for b in pieces.blocks(shard, entry.by_expert))
        rows = [
            [*start, *(axis.stop - axis.start for axis in here), 0, 0] for start, here in blocks
        ]
        tensors[entry.key] = entry.dtype, entry.whole_shape, rows
    labelled = (
        "optimizers",
        "schedulers",
        "state",
        "settings",
        "adjustable",
        "unknown_orders",
        "random",
    )
    return json.dumps(
        {"tensors": tensors, "tied": [], "files": 1, **{name: {} for name in labelled}}
    )


def commit(reports: list[str], grid: Grid, folder: Path) -> None:
    body, tables = merge_reports(map(json.loads, reports), grid)
    tensor_files.write(table := folder / "pieces.safetensors", tables)
    files = {table.name: table.stat().st_size} | {f"rank-{n:05}": 0 for n in range(len(reports))}
    content = {"format": manifest.FORMAT, "version": manifest.VERSION, "extras": {}, "layout": ""}
    content |= {"files": files, "pieces": table.name, **body}
    tensor_files.write_json(
        folder / manifest.NAME, content | {"digest": manifest.digest_of(content)}
    )


def find_pieces(rank: int, world: int, layers: int, folder: Path) -> None:
    reader = pieces.PieceReader(folder, manifest.read(folder / manifest.NAME))
    for entry in entries_of(rank, world, layers):
        for shard, _ in entry.parts:
            assert reader.pieces_for(entry.key, shard)


def cost_of(call: Call, rounds: int) -> str:
    best = min(harness.time_alone(call, rounds, warm_up=0).rounds)
    return f"{milliseconds(best)}, {megabytes(harness.peak_python_bytes(call))}"


def costs_for(world: int, layers: int, folder: Path, rounds: int) -> list[str]:
    grid, rank = Grid.of_degrees(world, 1, 1, EP, 1, world), world // 2 + 1
    reports = [report_of(each, grid, layers) for each in range(world)]
    on_rank_0 = cost_of(lambda: commit(reports, grid, folder), 1)
    save = cost_of(lambda: report_of(rank, grid, layers), rounds)
    load = cost_of(lambda: find_pieces(rank, world, layers, folder), rounds)
    return [save, load, on_rank_0]


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=5, cpu_only=True)
    parser.add_argument("--ranks", type=int, nargs="+", default=[32, 1024])
    parser.add_argument("--layers", type=int, default=48)
    options = parser.start(arguments)
    table = Table("Ranks", "A rank's save", "A rank's load", "The manifest, on rank 0")
    with tempfile.TemporaryDirectory() as folder:
        for world in options.ranks:
            table.row(f"{world:,}", *costs_for(world, options.layers, Path(folder), options.rounds))


if __name__ == "__main__":
    main()
