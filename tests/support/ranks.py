"""Runs tests on real ranks.

A test marked `ranks(n)` is not run by the pytest that the user started. That one launches pytest
again on n ranks under paddle.distributed.launch, with all such tests of that n in one launch, and
reports what the ranks say. `ranks(n, "name")` keeps tests that leave global state in a launch of
their own. With the mark `fake_gpu`, the ranks run on tests/fakes. Alone, it means one rank.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import launch
import paddle_moe as pm
from support.tensors import PADDLE

SHARED = os.environ.get("PADDLE_MOE_TEST_FOLDER")  # set on the ranks only
TIMEOUT = int(os.environ.get("PADDLE_MOE_TEST_TIMEOUT", "900"))
TIMES = os.environ.get("PADDLE_MOE_TEST_TIMES")  # a file for the seconds of each test on ranks
ON_NCCL = bool(os.environ.get("PADDLE_MOE_TEST_NCCL"))  # with a GPU for each rank
FAKE_GPU = [] if ON_NCCL else [Path(__file__).parents[1] / "fakes/run.py"]
_NEED_FAKE_GPU = ("fleet", "trainer")  # fleet's groups hang on plain gloo
_ON_RANKS = ("-xq", "--tb=short", "-p", "no:cacheprovider")
_outcomes = {}


class _Launch(NamedTuple):
    ranks: int
    name: str
    on_fake_gpu: bool


def start(ranks, logs, arguments, *, port=None, nodes=1, **environment):
    logs.mkdir(parents=True, exist_ok=True)
    command = [*launch.command(ranks, logs, port, nodes, ON_NCCL), *map(str, arguments)]
    common = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONWARNINGS": "error:::paddle_moe"}
    with open(logs / "launcher.txt", "w") as output:
        return subprocess.Popen(
            command,
            env=launch.environment(ON_NCCL) | common | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def finish(launcher, logs, timeout=TIMEOUT):
    """The launcher's exit code, or None if it timed out, and the end of each rank's log."""
    try:
        code = launcher.wait(timeout)
    except subprocess.TimeoutExpired:
        code = None
        launcher.send_signal(signal.SIGTERM)  # which it passes on to its ranks
        launcher.wait(60)
    files = sorted(logs.glob("workerlog.*")) or [logs / "launcher.txt"]
    return code, "\n".join(f"--- {f.name}\n{f.read_text(errors='replace')[-3000:]}" for f in files)


def _run_batch(kind, node_ids, root):
    ranks = kind.ranks
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script = folder / "run_pytest.py"
        script.write_text("import sys, pytest\nsys.exit(pytest.main(sys.argv[1:]))\n")
        (folder / "tests.json").write_text(json.dumps(node_ids))
        files = dict.fromkeys(root / node.partition("::")[0] for node in node_ids)
        arguments = [*(FAKE_GPU if kind.on_fake_gpu else []), script, *_ON_RANKS, *files]
        launcher = start(
            ranks, folder / "logs", arguments, PADDLE_MOE_TEST_FOLDER=name, TMPDIR=name
        )
        code, logs = finish(launcher, folder / "logs")
        reports = [
            json.loads(line)
            for file in sorted(folder.glob("rank*.jsonl"))
            for line in file.read_text().splitlines()
        ]
    for node in node_ids:
        own = [report for report in reports if report["node"] == node]
        if failures := [report["text"] for report in own if report["outcome"] == "failed"]:
            _outcomes[node] = ("failed", failures[0])
        elif len(own) < ranks:
            _outcomes[node] = ("failed", f"Not all ranks got through (exit code {code}).\n{logs}")
        else:
            _outcomes[node] = (own[0]["outcome"], own[0]["text"])
            continue
        return  # the ranks stopped here, so the tests after it get a new launch


def _launch_of(item):
    marker, asks = item.get_closest_marker("ranks"), bool(item.get_closest_marker("fake_gpu"))
    if marker is None:
        return _Launch(1, "", True) if asks else None
    ranks, name = (*marker.args, "")[:2]
    return _Launch(ranks, name, asks or name in _NEED_FAKE_GPU)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under pytest-xdist, the tests of one launch must go to one worker."""
    if SHARED:
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[node] for node in json.loads(Path(SHARED, "tests.json").read_text())]
    for item in items:
        item.plain_id = item.nodeid  # to which xdist is about to add the group
        if kind := _launch_of(item):
            item.add_marker(pytest.mark.xdist_group("-".join(map(str, kind))))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (kind := _launch_of(pyfuncitem)) is None:
        return None
    if SHARED:
        if kind.ranks > 1:
            dist.init_parallel_env()
        return None
    if ON_NCCL and kind.ranks > paddle.device.cuda.device_count():
        pytest.skip(f"needs {kind.ranks} GPUs")
    if kind.on_fake_gpu and not ON_NCCL and (PADDLE != (3, 3) or paddle.is_compiled_with_cuda()):
        pytest.skip("the fakes are for the CPU build of Paddle 3.3")
    if pyfuncitem.plain_id not in _outcomes:
        items = pyfuncitem.session.items
        later = items[items.index(pyfuncitem) :]
        batch = [item.plain_id for item in later if _launch_of(item) == kind]
        _run_batch(kind, batch, pyfuncitem.config.rootpath)
    outcome, text = _outcomes[pyfuncitem.plain_id]
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    return True


def pytest_runtest_logreport(report):
    if SHARED and (report.when == "call" or not report.passed):
        text = f"Rank {dist.get_rank()}: {report.longreprtext}"
        with open(Path(SHARED, f"rank{dist.get_rank()}.jsonl"), "a") as file:
            line = {"node": report.nodeid, "outcome": report.outcome, "text": text}
            print(json.dumps(line), file=file)
        if TIMES and dist.get_rank() == 0:
            with open(TIMES, "a") as file:
                print(f"{report.duration:.1f} {report.nodeid}", file=file)


@pytest.fixture
def shared_path(request, tmp_path):
    """A folder that is the same on all ranks."""
    folder = Path(SHARED or tmp_path, request.node.name)
    folder.mkdir(exist_ok=True)
    return folder


@contextlib.contextmanager
def counting_collectives():
    """Yields the names of the collectives that run inside it. They do run."""
    calls = []
    backend = type(dist.get_group(0).process_group)

    def spy(name):
        real = getattr(backend, name)
        return lambda *arguments, **options: calls.append(name) or real(*arguments, **options)

    with contextlib.ExitStack() as stack:
        names = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce")
        for name in (
            *names,
            "reduce_scatter_tensor",
            "all_to_all_single",
            "send",
            "recv",
            "barrier",
        ):
            stack.enter_context(mock.patch.object(backend, name, spy(name)))
        yield calls


def forget_fleet():
    """Or a second `fleet.init` would keep the first one's topology."""
    fleet.base.topology._HYBRID_PARALLEL_GROUP = None
    vars(fleet.fleet).pop("_hcg", None)


def init_fleet(split_param=False, settings=None, **degrees):
    """`settings` are by the part of the strategy that they go into."""
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, **degrees}
    strategy.hybrid_configs["sharding_configs"].split_param = split_param
    for part, values in (settings or {}).items():
        if part == "pipeline_configs":
            strategy.pipeline_configs = values
            continue
        for name, value in values.items():
            setattr(strategy.hybrid_configs[part], name, value)
    forget_fleet()
    fleet.init(is_collective=True, strategy=strategy)
    return pm.Layout.from_fleet()


def with_own_experts_on_nccl(test):
    """Declared experts turn overlap off in their process, so they get a launch of their own."""
    return pytest.mark.slow(pytest.mark.fake_gpu(pytest.mark.ranks(4, "own-experts")(test)))


def on_every_rank(value):
    gathered = []
    dist.all_gather_object(gathered, value)
    return gathered


def mine(*by_rank):
    return by_rank[dist.get_rank()]
