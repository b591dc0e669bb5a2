"""Times a save and a load of GPT-2 with AdamW, beside safetensors alone on the same bytes.

Contenders take turns. Extra memory is the peak of the resident size over what stays resident.
"""

import argparse
import ctypes
import gc
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import paddle
from safetensors.numpy import load_file, save_file

import paddle_moe as pm
from paddle_moe.files.tensor_files import flush, view


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def seconds_and_bytes(call: Callable[[], object]) -> tuple[float, int]:
    call()  # a virtual machine is slow to hand out memory that has not just been freed
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    kept = call()
    seconds = time.perf_counter() - start
    ctypes.CDLL(None).malloc_trim(0)
    extra = resident("VmHWM") - max(before, resident("VmRSS"))
    del kept
    return seconds, extra


def main(folder: Path, layers: int, rounds: int) -> None:
    model = pm.models.GPT2LMHeadModel(pm.models.GPT2Config(n_layer=layers))
    optimizer = pm.optimizer.AdamW(parameters=model.parameters())
    for each in model.parameters():
        each._copy_gradient_from(each.detach())
    optimizer.step()
    state = {each.name: each for each in model.parameters()} | optimizer.state_dict()
    arrays, file = {name: view(each) for name, each in state.items()}, folder / "bare.safetensors"
    size = sum(each.nbytes for each in arrays.values())

    def bare_save() -> None:
        save_file(arrays, file)
        flush(file)

    def load_afresh() -> object:
        fresh = pm.optimizer.AdamW(parameters=model.parameters())
        pm.load_checkpoint(folder, model, fresh)
        return fresh

    bare_load = partial(load_file, file)

    def stall_and_copy() -> tuple[float, float]:
        start = time.perf_counter()
        saving: Any = pm.save_checkpoint(folder, model, optimizer, wait=False)
        stall = time.perf_counter() - start
        saving.result()
        start, copies = time.perf_counter(), [each.copy() for each in arrays.values()]
        copy = time.perf_counter() - start
        del copies
        return stall, copy

    rows = {
        "save": (partial(pm.save_checkpoint, folder, model, optimizer), bare_save),
        "load, into a new optimizer": (load_afresh, bare_load),
        "load, over existing state": (
            partial(pm.load_checkpoint, folder, model, optimizer),
            bare_load,
        ),
    }
    results = defaultdict(list)
    for _ in range(rounds):
        for name, (ours, bare) in rows.items():
            results[name].append((*seconds_and_bytes(ours), seconds_and_bytes(bare)[0]))
    print(f"{size / 1e9:.2f} GB of state.\n")
    print(f"| call | ours | safetensors | our time over theirs | extra copies |\n{'|---' * 5}|")
    for name, timed in results.items():
        ours, peaks, bare = zip(*timed, strict=True)
        ratio = median(a / b for a, b in zip(ours, bare, strict=True))
        cells = (
            f"{median(ours):.2f} s | {median(bare):.2f} s | {ratio:.2f} | {max(peaks) / size:.2f}"
        )
        print(f"| {name} | {cells} |")
    stalls, copies = zip(*(stall_and_copy() for _ in range(rounds)), strict=True)
    ratio = median(a / b for a, b in zip(stalls, copies, strict=True))
    print(f"\nwait=False stalls for {median(stalls):.2f} s: {ratio:.2f} times a bare copy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    paddle.set_device("cpu")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(Path(scratch), options.layers, options.rounds)
