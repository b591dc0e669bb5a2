"""Times a model whose experts are layers in a LayerList, at a tenth of their number and at all.

Run it on ranks, over which the experts are spread. The experts are tiny, so the host's work shows.
"""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddle import nn

import harness
import paddle_moe as pm
from harness import Table, milliseconds
from paddle_moe.comm import collectives


def seconds_of_a_job(layers: int, experts: int, folder: Path) -> dict[str, float]:
    layout, found = pm.Layout(ep=dist.get_world_size()), {}

    def timed(label: str, call: harness.Call) -> None:
        found[label] = harness.time_alone(call, rounds=1, warm_up=0).seconds

    def backward() -> None:
        paddle.autograd.backward([each.sum() for each in model.parameters()])

    def plan() -> None:
        groups, clip = pm.create_param_groups(model, 0.1), pm.ClipGradByGlobalNorm(1.0)
        adamw = pm.optimizer.AdamW(parameters=groups, grad_clip=clip)
        optimizers.append(pm.optimizer.DistributedOptimizer(adamw, layout))
        optimizers[0].step()

    def expert() -> nn.Layer:
        return nn.Sequential(nn.Linear(16, 16, bias_attr=False), nn.Linear(16, 16, bias_attr=False))

    own, optimizers = range(experts // layout.ep), []
    model = nn.LayerList([nn.LayerList([expert() for _ in own]) for _ in range(layers)])
    timed("declare_experts", lambda: [pm.sharding.declare_experts(e, layout) for e in model])
    backward()
    timed("The plan and the first step", plan)
    for _ in range(6):
        optimizers[0].clear_grad()
        backward()
        timed("A steady step", optimizers[0].step)
    timed("gradient_norms", lambda: pm.gradient_norms(model, layout))
    timed("save_checkpoint", lambda: pm.save_checkpoint(folder, model, optimizers[0]))
    timed("load_checkpoint", lambda: pm.load_checkpoint(folder, model, optimizers[0]))
    timed("gather_state_dict", lambda: pm.gather_state_dict(model, layout))
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=3)
    parser.add_argument("--layers", type=harness.positive_int, default=16)
    parser.add_argument("--experts", type=harness.positive_int, default=256, help="in each layer")
    options = parser.start(arguments)
    world, ranks = pm.Layout().world, dist.get_world_size()
    counts = [max(round(options.experts / ranks / each), 1) * ranks for each in (10, 1)]
    with tempfile.TemporaryDirectory() as own:
        folder = Path(collectives.all_gather_json(own, world)[0])
        jobs = {str(n): partial(seconds_of_a_job, options.layers, n, folder) for n in counts}
        few, many = harness.take_turns(jobs, options.rounds, warm_up=0).values()
        collectives.all_gather_json(0, world)  # so that no rank is still reading
    sizes = (f"{options.layers} x {count} experts" for count in counts)
    table = Table(f"On {ranks} rank(s)", *sizes, "Growth over the experts'")
    for label in few[0]:
        small, large = (min(each[label] for each in runs) for runs in (few, many))
        growth = large / small / (counts[1] / counts[0])
        table.row(label, milliseconds(small), milliseconds(large), f"{growth:.2f}")


if __name__ == "__main__":
    main()
