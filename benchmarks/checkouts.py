"""Times this checkout beside another that has been built in place: checkouts.py FOLDER

Two versions of the extension cannot share a process, so each has ranks of its own, which sleep
while the other's take their turn.
"""

import gc
import itertools
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Client, Connection
from pathlib import Path

import harness
import paddle_moe as pm
import reduce
from harness import Call, Lap, Prepared, Table, Timing
from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tools"))
import launch  # noqa: E402

CALLS = {1: ["clip", "step"], 2: ["sync_gradients", "wrapper", "wrapper with ZeRO"]}  # by ranks
Case = tuple[str, str, str]  # the call, the workload and the dtype


def contender(call: str, workload: str, dtype: str) -> Prepared:
    if call.startswith("wrapper"):
        return reduce.training(WORKLOADS[workload], reduce.zero(2 if "ZeRO" in call else 1))
    layout, weights = pm.Layout(), reduce.weights(WORKLOADS[workload], dtype)
    for each in weights:
        each.clone().backward()
    clip = pm.ClipGradByGlobalNorm(1.0, layout=layout)
    pairs = [(each, each.grad) for each in weights]
    step = pm.optimizer.AdamW(parameters=weights, grad_clip=clip, multi_precision=True).step
    calls = {"clip": lambda: clip(pairs), "step": step}

    def prepare() -> Call:
        clip.clip_norm *= 0.95  # or there would be nothing left to scale
        return calls.get(call, lambda: pm.sync_gradients(weights, layout))

    return Prepared(prepare)


def serve(address: str) -> None:
    """Runs a rank, which answers each case with the time of one call, until it is sent None."""
    with Client(address) as driver:
        case = driver.recv()
        while case is not None:
            current, prepared = case, contender(*case)
            with harness.frozen_heap():
                while case == current:
                    driver.send(harness.time_turn(prepared))
                    case = driver.recv()
            del prepared
            gc.collect()


@contextmanager
def ranks_of(checkout: Path, count: int, threads: int | None) -> Iterator[list[Connection]]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/socket")
        server.settimeout(60)
        server.listen()
        command = [*launch.command(count, Path(folder, "logs")), __file__, "as-a-rank", address]
        environment = launch.environment() | {"PYTHONPATH": str(checkout.resolve())}
        environment |= {"PADDLE_MOE_NUM_THREADS": str(threads)} if threads else {}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as launcher:
            try:
                connections = [Connection(server.accept()[0].detach()) for _ in range(count)]
                yield connections
                for each in connections:
                    each.send(None)
            except BaseException:
                launcher.terminate()
                raise


def turn(ranks: list[Connection], case: Case) -> Lap:
    for each in ranks:
        each.send(case)
    return max(each.recv() for each in ranks)


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=15, cpu_only=True)
    parser.add_argument("other", type=Path)
    names = ["gpt2", "moe-fine", "tiny"]
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=names)
    parser.add_argument("--calls", nargs="+", choices=CALLS[1] + CALLS[2])
    options = parser.start(arguments)
    if not any((options.other / "paddle_moe").glob("_C*.so")):
        parser.error(f"{options.other} is not built. Run setup.py build_ext --inplace there.")
    table = Table("call", "workload", "dtype", "this", "other", "our speed over theirs")
    for count, calls in CALLS.items():
        cases = itertools.product(calls, options.workloads, ["float32", "bfloat16"][: 3 - count])
        if not (chosen := [each for each in cases if each[0] in (options.calls or calls)]):
            continue
        with ExitStack() as stack:
            versions = {
                name: stack.enter_context(ranks_of(checkout, count, options.threads))
                for name, checkout in [("this", ROOT), ("other", options.other)]
            }
            for case in chosen:
                turns = {name: partial(turn, ranks, case) for name, ranks in versions.items()}
                laps = harness.take_turns(turns, options.rounds, warm_up=4)
                this, other = map(Timing.of, laps.values())
                table.row(*case, this, other, f"{this.speed_over(other):.2f}x")


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["as-a-rank"] else main()
