"""Measures the peak memory and the time of loading and exporting a decoder, on the worst rank.

python tools/launch.py 2 benchmarks/model_loading.py --tp 2

Without a name, the model is a random Qwen3-MoE in bfloat16 files. The bound is 1.3 times a rank's
share of the weights, plus the largest tensor of the files as it is loaded.
"""

import argparse
import math
import tempfile
from pathlib import Path

import harness
import paddle_moe as pm
from harness import Table, megabytes
from paddle_moe.comm.collectives import all_gather_json, patiently
from paddle_moe.models import CausalLM, CausalLMConfig
from paddle_moe.models.files.stored import stored_tensors


def write_random_model(folder: Path, layers: int, hidden: int) -> None:
    sizes = {"hidden_size": hidden, "moe_intermediate_size": hidden // 2, "vocab_size": 8 * hidden}
    config = CausalLMConfig("qwen3_moe", num_hidden_layers=layers, num_experts=16, **sizes)
    CausalLM(config).to(dtype="bfloat16").save_pretrained(folder)


def report(options: argparse.Namespace, scratch: Path) -> None:
    layout = pm.Layout(tp=options.tp, ep=options.ep)
    scratch = Path(all_gather_json(str(scratch), layout.world)[0])
    with patiently(layout.world):
        if layout.rank == 0 and options.name is None:
            write_random_model(scratch / "start", options.layers, options.hidden)
    name = options.name or scratch / "start"
    loading = harness.peak_memory(
        lambda: CausalLM.from_pretrained(name, layout=layout, dtype=options.dtype, progress=False)
    )
    model = loading.result
    exporting = harness.peak_memory(lambda: model.save_pretrained(scratch / "export"))
    share = sum(math.prod(each.shape) * each.element_size() for each in model.parameters())
    sizes = (math.prod(each.shape) * each.tensor.element_size() for each in stored_tensors(model))
    share, largest = harness.worst_rank([share, max(sizes)])
    Table("layout", "share", "bound", "peak of a load", "more for an export").row(
        f"tp {layout.tp}, ep {layout.ep}",
        megabytes(share),
        megabytes(1.3 * share + largest),
        *(
            f"{megabytes(each.over_start)}, in {each.seconds:.1f} s"
            for each in (loading, exporting)
        ),
    )


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, cpu_only=True)
    parser.add_argument("name", nargs="?", help="on the hub, or a folder")
    for option, default in (("tp", 1), ("ep", 1), ("layers", 8), ("hidden", 1024)):
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--dtype", default="float32")
    with tempfile.TemporaryDirectory() as folder:
        report(parser.start(arguments), Path(folder))


if __name__ == "__main__":
    main()
