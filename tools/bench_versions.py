"""Times this checkout beside another that has been built in place: bench_versions.py FOLDER

Two versions of the extension cannot share a process, so each has ranks of its own, which sleep
while the other's take their turn. A time is the slower rank's median, and a ratio the median of
each round's.
"""

import argparse
import gc
import itertools
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Client, Connection
from pathlib import Path
from statistics import median

import launch
from workloads import WORKLOADS

CALLS = {1: ["clip", "step"], 2: ["sync_gradients", "wrapper", "wrapper with ZeRO"]}  # by ranks


def contender(call: str, workload: str, dtype: str) -> Callable[[], Callable[[], object]]:
    """What it does before it gives the call is not timed."""
    import bench_reduce  # only now, so that the driver loads no version of the package

    import paddle_moe as pm

    if call.startswith("wrapper"):
        return bench_reduce.training(workload, bench_reduce.zero(2 if "ZeRO" in call else 1))
    layout, weights = pm.Layout(), bench_reduce.weights(workload, dtype)
    for each in weights:
        each.clone().backward()
    clip = pm.ClipGradByGlobalNorm(1.0, layout=layout)
    pairs = [(each, each.grad) for each in weights]
    step = pm.optimizer.AdamW(parameters=weights, grad_clip=clip, multi_precision=True).step
    calls = {"clip": lambda: clip(pairs), "step": step}

    def prepare() -> Callable[[], object]:
        clip.clip_norm *= 0.95  # or there would be nothing left to scale
        return calls.get(call, lambda: pm.sync_gradients(weights, layout))

    return prepare


def serve(address: str) -> None:
    """A rank: it takes a case, or True for one timed call, or None to end."""
    with Client(address) as driver:
        while (order := driver.recv()) is not None:
            if order is not True:
                prepare = None
                gc.unfreeze()
                gc.collect()
                prepare = contender(*order)
                gc.freeze()
            call = prepare()
            driver.send("ready")
            driver.recv()
            start = time.perf_counter()
            call()
            driver.send(time.perf_counter() - start)
            del call


@contextmanager
def ranks_of(checkout: Path, count: int) -> Iterator[list[Connection]]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/socket")
        server.settimeout(60)
        server.listen()
        command = [*launch.command(count, Path(folder, "logs")), __file__, "as-a-rank", address]
        environment = launch.environment() | {"PYTHONPATH": str(checkout.resolve())}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as launcher:
            try:
                connections = [Connection(server.accept()[0].detach()) for _ in range(count)]
                yield connections
                for each in connections:
                    each.send(None)
            except BaseException:
                launcher.terminate()
                raise


def turn(ranks: list[Connection], order: object) -> float:
    for message in (order, "go"):
        time.sleep(0.02)  # for the last threads to stop spinning
        for each in ranks:
            each.send(message)
        answers = [each.recv() for each in ranks]
    return max(answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    names = ["gpt2", "moe-fine", "tiny"]
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=names)
    parser.add_argument("--calls", nargs="+", choices=CALLS[1] + CALLS[2])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if not any((options.other / "paddle_moe").glob("_C*.so")):
        parser.error(f"{options.other} is not built. Run setup.py build_ext --inplace there.")
    print(f"| call | workload | dtype | this | other | our speed over theirs |\n{'|---' * 6}|")
    for count, calls in CALLS.items():
        cases = itertools.product(calls, options.workloads, ["float32", "bfloat16"][: 3 - count])
        if not (chosen := [each for each in cases if each[0] in (options.calls or calls)]):
            continue
        with ExitStack() as stack:
            checkouts = (Path(__file__).parents[1], options.other)
            versions = [stack.enter_context(ranks_of(each, count)) for each in checkouts]
            for case in chosen:
                orders = [case, *[True] * (options.rounds + 3)]  # four rounds warm up
                rounds = [[turn(ranks, order) for ranks in versions] for order in orders][4:]
                times = (f"{median(each) * 1e3:.4g} ms" for each in zip(*rounds, strict=True))
                ratio = median(theirs / ours for ours, theirs in rounds)
                print(f"| {' | '.join((*case, *times))} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["as-a-rank"] else main()
