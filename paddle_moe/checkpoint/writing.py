"""Writes the ranks' snapshots, merges their reports into a manifest, and commits the checkpoint.

The writing makes no collective and runs no op, so it can overlap with training.

Only rank 0 reads all ranks' reports, so the other ranks' bookkeeping does not grow with the world
size. Writers lock `.checkpoint.lock`. That empty file stays, but the lock ends with its process.
Each save removes what killed saves have left, so the disk never holds more than two checkpoints.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from paddle_moe import _shutdown
from paddle_moe.checkpoint import manifest, random_state
from paddle_moe.checkpoint.pieces import Table, checksum
from paddle_moe.checkpoint.save_plan import Snapshot
from paddle_moe.comm import collectives
from paddle_moe.comm.store_barrier import StoreBarrier
from paddle_moe.files import tensor_files
from paddle_moe.layout.grid import Grid
from paddle_moe.layout.layout import Layout, signature

_TABLES = "pieces.safetensors"  # first in the order of names, before each rank's files
_BY_LABEL = ("optimizers", "schedulers", "state", "settings", "adjustable")


class CheckpointWriter:
    """Writes one checkpoint. Every rank must make it, and may then call `run` on any thread."""

    def __init__(self, path: Path, layout: Layout, snapshot: Snapshot, extras: Any) -> None:
        self._folder, self._layout = manifest.folder_at(path.absolute()), layout
        self._snapshot, self._extras = snapshot, extras
        name = collectives.all_gather_json(self._folder.new_draft().name, layout.world)[0]
        self._draft, self._barrier = self._folder.path / name, StoreBarrier(name)

    def run(self) -> None:
        is_first_rank, together = self._layout.rank == 0, self._barrier.together
        with closing(self._barrier), ExitStack() as turn:
            turn.callback(self._snapshot.arrays.clear)
            with together():
                if is_first_rank:
                    manifest.require_ours(self._folder.path / manifest.NAME)
                    turn.enter_context(self._folder.drafting(self._draft))
            with together():
                report = self._write()
                if not is_first_rank:
                    tensor_files.write_json(
                        self._file(self._layout.rank, "json"), report, compact=True
                    )
            with together(), turn:
                if is_first_rank:
                    self._commit(report)

    def _file(self, rank: int, kind: str = "safetensors") -> Path:
        digits = max(5, len(str(self._layout.world_size - 1)))
        return self._draft / f"rank-{rank:0{digits}}.{kind}"

    def _files(self, rank: int, count: int) -> list[Path]:
        """In the order of their names."""
        last = self._file(rank)
        return [*(last.with_stem(f"{last.stem}-{n:07}") for n in range(count - 1)), last]

    def _write(self) -> dict[str, Any]:
        if not self._draft.is_dir():
            raise FileNotFoundError(
                f"{self._folder.path} is not the folder that rank 0 saves to. Give every rank the "
                "same path, on a file system that they share."
            )
        snapshot, contents = self._snapshot, self._snapshot.files()
        files = self._files(self._layout.rank, len(contents))

        def write(index: int) -> None:
            tensor_files.write(files[index], {n: snapshot.arrays[n] for n in contents[index]})

        for index in range(len(files) - 1):
            write(index)
        with _shutdown.beside(lambda: write(-1)):  # so that the checksums cost no time
            report = snapshot.report()
        snapshot.arrays.clear()
        return report | {"sizes": [each.stat().st_size for each in files]}

    def _reports(self, own: dict[str, Any], sizes: dict[str, int]) -> Iterator[dict[str, Any]]:
        """One at a time. It notes the sizes of their files."""
        for rank in range(self._layout.world_size):
            listing = self._file(rank, "json")
            report = (
                own if rank == 0 else tensor_files.read_json(listing) if listing.exists() else {}
            )
            written = report["sizes"] if report else [-1]
            for file, size in zip(self._files(rank, len(written)), written, strict=True):
                if not file.exists() or file.stat().st_size != size:
                    raise FileNotFoundError(
                        f"Rank 0 cannot see all of {file}, which another rank has written. Save to "
                        "a folder that all ranks share."
                    )
                sizes[f"{self._draft.name}/{file.name}"] = size
            listing.unlink(missing_ok=True)
            yield report

    def _commit(self, report: dict[str, Any]) -> None:
        folder, draft, sizes = self._folder, self._draft, dict[str, int]()
        body, tables = merge_reports(self._reports(report, sizes), self._layout.grid)
        tensor_files.write(draft / _TABLES, tables)
        sizes[pieces := f"{draft.name}/{_TABLES}"] = (draft / _TABLES).stat().st_size
        content = {"format": manifest.FORMAT, "version": manifest.VERSION, "digest": ""}
        content |= {"extras": self._extras, "layout": signature(self._layout), "files": sizes}
        content |= {"pieces": pieces, **body}
        content["digest"] = manifest.digest_of(content)
        tensor_files.write_json(draft / manifest.NAME, content)
        with suppress(FileNotFoundError, ValueError):  # a damaged one may name anything
            earlier = manifest.read(folder.path / manifest.NAME)["files"]
            folder.give_up([name.partition("/")[0] for name in earlier])
        folder.switch(draft, [manifest.NAME])


def merge_reports(reports: Iterable[Any], grid: Grid) -> tuple[manifest.Manifest, dict[str, Table]]:
    """Builds the manifest from the reports, in the order of ranks. Files are numbered from 1."""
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
    """A tensor's pieces, each once, though all stages that share a weight have written it."""
    ndim = len(shape)
    rows = rows[np.sort(np.unique(rows[:, :-1], axis=0, return_index=True)[1])]
    if len({tuple(start) for start in rows[:, :ndim].tolist()}) < len(rows):
        raise _conflict(key, bisect(first_files, rows[-1, -1]) - 1)
    if rows[:, ndim:-2].prod(1).sum() != prod(shape):
        raise ValueError(
            f"The ranks' shards of '{key}' do not make up the whole. Shard it over one layout, and "
            "step a sharded weight on all of its ranks."
        )
    return rows


def _conflict(key: str, rank: int) -> ValueError:
    return ValueError(
        f"Two ranks hold different values for '{key}', one of them rank {rank}. Give each pipeline "
        "stage's layers names of their own. State that is sharded unlike its weight needs "
        "checkpoint_axes on its optimizer."
    )
