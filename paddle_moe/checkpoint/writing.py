"""Writes the ranks' snapshots, and switches to them. It makes no collective, and runs no op."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from paddle_moe import _shutdown
from paddle_moe.checkpoint import manifest, merging
from paddle_moe.checkpoint.holdings import Snapshot
from paddle_moe.comm import collectives
from paddle_moe.comm.store_barrier import StoreBarrier
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import Layout, signature

_TABLES = "pieces.safetensors"  # first in the order of names, before each rank's files


class Writing:
    """Every rank must make it. `run` may then be on any thread."""

    def __init__(self, path: Path, layout: Layout, snapshot: Snapshot, extras: Any) -> None:
        self._folder, self._layout = manifest.folder_at(path.absolute()), layout
        self._snapshot, self._extras = snapshot, extras
        name = collectives.all_gather_json(self._folder.new_draft().name, layout.world)[0]
        self._draft, self._meeting = self._folder.path / name, StoreBarrier(name)

    def run(self) -> None:
        leads, together = self._layout.rank == 0, self._meeting.together
        with closing(self._meeting), ExitStack() as turn:
            turn.callback(self._snapshot.arrays.clear)
            with together():
                if leads:
                    manifest.require_ours(self._folder.path / manifest.NAME)
                    turn.enter_context(self._folder.drafting(self._draft))
            with together():
                report = self._write()
                if not leads:
                    tensor_files.write_json(
                        self._file(self._layout.rank, "json"), report, compact=True
                    )
            with together(), turn:
                if leads:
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
        body, tables = merging.merge(self._reports(report, sizes), self._layout.grid)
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
