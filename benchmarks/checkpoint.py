"""Times a save and a load of GPT-2 with AdamW, beside safetensors alone on the same bytes.

Extra copies are the peak of resident memory over what stays resident, divided by the state's size.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

import harness
import paddle_moe as pm
from harness import Call, Prepared, Table
from paddle_moe.files.tensor_files import flush, view


def rehearsed(call: Call) -> Prepared:
    """Calls it once untimed: a virtual machine is slow to hand out memory not just freed."""

    def prepare() -> Call:
        call()
        harness.release_memory()
        return call

    return Prepared(prepare)


def report_stall(save: Call, arrays: list[np.ndarray], rounds: int) -> None:
    """Times how long a background save holds up the training, beside a bare copy."""
    pending: list[Any] = []

    def copy_after_the_save() -> Call:
        pending.pop().result()
        return lambda: [each.copy() for each in arrays]

    contenders = {"stall": lambda: pending.append(save()), "copy": Prepared(copy_after_the_save)}
    stall, copy = harness.time_in_turns(contenders, rounds, warm_up=0).values()
    table = Table("call", "stall", "bare copy", "our time over theirs")
    table.row("save with wait=False", stall, copy, f"{copy.speed_over(stall):.2f}")


def report(folder: Path, config: pm.models.GPT2Config, rounds: int) -> None:
    model = pm.models.GPT2LMHeadModel(config)
    optimizer = pm.optimizer.AdamW(parameters=model.parameters())
    for each in model.parameters():
        each._copy_gradient_from(each.detach())
    optimizer.step()
    state = {each.name: each for each in model.parameters()} | optimizer.state_dict()
    arrays, file = {name: view(each) for name, each in state.items()}, folder / "bare.safetensors"
    size = sum(each.nbytes for each in arrays.values())
    save, load = (partial(f, folder, model) for f in (pm.save_checkpoint, pm.load_checkpoint))

    def bare_save() -> None:
        save_file(arrays, file)
        flush(file)

    def load_afresh() -> object:
        load(fresh := pm.optimizer.AdamW(parameters=model.parameters()))
        return fresh

    print(f"{size / 1e9:.2f} GB of state.")
    table = Table("call", "ours", "safetensors", "our time over theirs", "extra copies")
    for name, call, bare_call in [
        ("save", partial(save, optimizer), bare_save),
        ("load, into a new optimizer", load_afresh, partial(load_file, file)),
        ("load, over existing state", partial(load, optimizer), partial(load_file, file)),
    ]:
        contenders = {"ours": rehearsed(call), "bare": rehearsed(bare_call)}
        ours, bare = harness.time_in_turns(contenders, rounds, warm_up=0).values()
        extra = harness.peak_memory(call).temporary / size
        table.row(name, ours, bare, f"{bare.speed_over(ours):.2f}", f"{extra:.2f}")
    report_stall(partial(save, optimizer, wait=False), list(arrays.values()), rounds)


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=7, cpu_only=True)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--hidden", type=int, default=768, help="a multiple of the 12 heads")
    options = parser.start(arguments)
    config = pm.models.GPT2Config(n_layer=options.layers, n_embd=options.hidden)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        report(Path(folder), config, options.rounds)


if __name__ == "__main__":
    main()
