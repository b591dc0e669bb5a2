"""The peak memory and the time of loading and exporting a decoder, on the worst rank.

python tools/launch.py 2 tools/bench_loading.py --tp 2

Without a name, the model is a random Qwen3-MoE in bfloat16 files. The bound is 1.3 times a rank's
share of the weights, plus the largest tensor of the files as it is loaded.
"""

import argparse
import ctypes
import gc
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

import paddle_moe as pm
from bench_checkpoint import resident
from paddle_moe.comm.collectives import all_gather_json, patiently
from paddle_moe.models import CausalLM, CausalLMConfig
from paddle_moe.models.files.stored import stored_tensors


def measured(call: Callable[[], Any]) -> tuple[Any, float, int]:
    """With its time, and its peak of resident memory over what there was before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    result = call()
    return result, time.perf_counter() - start, resident("VmHWM") - before


def write_random_model(folder: Path, layers: int, hidden: int) -> None:
    sizes = {"hidden_size": hidden, "moe_intermediate_size": hidden // 2, "vocab_size": 8 * hidden}
    config = CausalLMConfig("qwen3_moe", num_hidden_layers=layers, num_experts=16, **sizes)
    CausalLM(config).to(dtype="bfloat16").save_pretrained(folder)


def main(options: argparse.Namespace, scratch: Path) -> None:
    layout = pm.Layout(tp=options.tp, ep=options.ep)
    scratch = Path(all_gather_json(str(scratch), layout.world)[0])
    with patiently(layout.world):
        if layout.rank == 0 and options.name is None:
            write_random_model(scratch / "start", options.layers, options.hidden)
    name = options.name or scratch / "start"
    model, *loading = measured(
        lambda: CausalLM.from_pretrained(name, layout=layout, dtype=options.dtype, progress=False)
    )
    _, *exporting = measured(lambda: model.save_pretrained(scratch / "export"))
    share = sum(math.prod(each.shape) * each.element_size() for each in model.parameters())
    sizes = (math.prod(each.shape) * each.tensor.element_size() for each in stored_tensors(model))
    everyone = all_gather_json([share, max(sizes), *loading, *exporting], layout.world)
    share, largest, load_time, peak, export_time, extra = map(max, zip(*everyone, strict=True))
    if layout.rank == 0:
        print(f"| layout | share | bound | peak of a load | more for an export |\n{'|---' * 5}|")
        cells = [f"tp {layout.tp}, ep {layout.ep}", f"{share / 1e6:,.0f} MB"]
        cells += [f"{(1.3 * share + largest) / 1e6:,.0f} MB"]
        cells += [f"{peak / 1e6:,.0f} MB, in {load_time:.1f} s"]
        cells += [f"{extra / 1e6:,.0f} MB, in {export_time:.1f} s"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", help="on the hub, or a folder")
    for option, default in (("tp", 1), ("ep", 1), ("layers", 8), ("hidden", 1024)):
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--dtype", default="float32")
    paddle.set_device("cpu")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
