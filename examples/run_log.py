"""Writes the records of a run's steps to log.jsonl, and to TensorBoard's event files."""

import json
import math
import time
from pathlib import Path
from typing import Any

Record = dict[str, Any]

TAGS = {  # TensorBoard's name for each key of a record
    "loss": "loss/train",
    "held_out_loss": "loss/held_out",
    "aux_loss": "loss/aux",
    "learning_rate": "optimizer/learning_rate",
    "skipped_steps": "optimizer/skipped_steps",
    "norm": "grad_norm/global",
    "factor": "clipping/coefficient",
    "limit": "clipping/max_norm",
}


class RunLog:
    """The logs in a run's folder. Opening them drops the steps after `last_step`."""

    def __init__(self, path: Path, last_step: int, tensorboard: bool) -> None:
        self.path, self.events = path, None
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{as_json(each)}\n" for each in read_log(path, last_step)))
        if tensorboard:
            from tensorboardX import SummaryWriter

            self.events = SummaryWriter(
                str(path.parent),
                purge_step=last_step + 1,  # in a new run too: TensorBoard ignores the first purge
                flush_secs=1,
                filename_suffix=f".{time.time_ns()}",  # or runs in one second would share a file
            )

    def write(self, record: Record) -> None:
        with self.path.open("a") as file:
            print(as_json(record), file=file)
        if self.events is not None:
            for tag, value in scalars(record).items():
                self.events.add_scalar(tag, value, record["step"])

    def close(self) -> None:
        if self.events is not None:
            self.events.close()


def scalars(record: Record) -> dict[str, float]:
    """Returns the finite figures of a record, by their names in TensorBoard."""
    found = {tag: record.get(key) for key, tag in TAGS.items()}
    found |= {f"grad_norm/{label}": norm for label, norm in record["norms"].items()}
    # Two curves for each layer, where one for each expert would make thousands. 1 is balanced.
    for layer, counts in enumerate(record.get("tokens_per_expert", [])):
        if mean := sum(counts) / len(counts):
            found[f"expert_load_max_over_mean/layer_{layer}"] = max(counts) / mean
            found[f"expert_load_min_over_mean/layer_{layer}"] = min(counts) / mean
    return {tag: each for tag, each in found.items() if each is not None and math.isfinite(each)}


def as_json(record: Record) -> str:
    """JSON has no NaN, so the norms of a skipped step become null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))


def read_log(log: Path, last_step: int) -> list[Record]:
    """A run that was cut short has logged steps past its checkpoint, the last perhaps in part."""
    lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {"step": last_step + 1}
            records += [record] if record["step"] <= last_step else []
        except (ValueError, TypeError, KeyError):
            if line.endswith((b"\n", b"\r")):
                raise ValueError(
                    f"Line {number} of {log} is no record. Delete that line."
                ) from None
    return records
