"""Writes the ranks' snapshots, and switches to them. It makes no collective, and runs no op."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from paddle_moe.checkpoint import manifest, merging
from paddle_moe.checkpoint.holdings import Snapshot
from paddle_moe.comm import collectives
from paddle_moe.comm.meeting import Meeting
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import Layout, signature

_TABLES = "pieces.safetensors"  # first in the order of names, before a file for each rank


class Writing:
    """Every rank must make it. `run` may then be on any thread."""

    def __init__(self, path: Path, layout: Layout, snapshot: Snapshot, extras: Any) -> None:
        self._folder, self._layout = manifest.folder_at(path.absolute()), layout
        self._snapshot, self._extras = snapshot, extras
        name = collectives.all_gather_json(self._folder.new_draft().name, layout.world)[0]
        self._draft, self._meeting = self._folder.path / name, Meeting(name)

    def run(self, hurries: bool) -> None:
        """`hurries` takes another thread, which Python no longer starts once the program ends."""
        leads, together = self._layout.rank == 0, self._meeting.together
        with closing(self._meeting), ExitStack() as turn:
            turn.callback(self._snapshot.arrays.clear)
            with together():
                if leads:
                    manifest.require_ours(self._folder.path / manifest.NAME)
                    turn.enter_context(self._folder.drafting(self._draft))
            with together():
                report = self._write(hurries)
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

    def _write(self, hurries: bool) -> dict[str, Any]:
        if not self._draft.is_dir():
            raise FileNotFoundError(
                f"{self._folder.path} is not the folder that rank 0 saves to. Give every rank the "
                "same path, on a file system that they share."
            )
        file, snapshot = self._file(self._layout.rank), self._snapshot
        if hurries:
            with ThreadPoolExecutor(1) as thread:  # so that the checksums cost no time
                writing, report = (
                    thread.submit(tensor_files.write, file, snapshot.arrays),
                    snapshot.report(),
                )
                writing.result()
        else:
            tensor_files.write(file, snapshot.arrays)
            report = snapshot.report()
        snapshot.arrays.clear()
        return report | {"size": file.stat().st_size}

    def _reports(self, own: dict[str, Any], sizes: dict[str, int]) -> Iterator[dict[str, Any]]:
        """One at a time. It notes the sizes of their files."""
        for rank in range(self._layout.world_size):
            file, listing = self._file(rank), self._file(rank, "json")
            report = own if rank == 0 else listing.exists() and tensor_files.read_json(listing)
            if not report or not file.exists() or file.stat().st_size != report["size"]:
                raise FileNotFoundError(
                    f"Rank 0 cannot see all of {file}, which another rank has written. Save to a "
                    "folder that all ranks share."
                )
            listing.unlink(missing_ok=True)
            sizes[f"{self._draft.name}/{file.name}"] = report["size"]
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
