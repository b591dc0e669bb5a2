"""Threads, forks, signals, dead ranks and wrong arguments. Each runs in a process of its own."""

import faulthandler
import functools
import inspect
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from support import ranks
from support.models import tiny_gpt2
from support.tensors import pairs, parameter, sparse_parameter, tensor, values


def clip_many_times(size, rounds=200):
    clip, given = pm.ClipGradByGlobalNorm(1), pairs([parameter(np.ones(size)) for _ in range(4)])
    for index in range(rounds):
        clip.clip_norm = 0.9**index
        clip(given)
        assert clip.last_norm == pytest.approx(
            0.9 ** (index - 1) if index else 2 * size**0.5, rel=2e-6
        )


def two_threads():
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(clip_many_times, [100_000, 70_001]))


def fork():
    """Paddle locks its allocator while a thread begins or ends, so the forks come in between."""
    has_begun, has_forked = threading.Event(), threading.Event()

    def keep_busy():
        while not has_forked.is_set():
            clip_many_times(100_000, 20)
            has_begun.set()

    busy = threading.Thread(target=keep_busy, daemon=True)
    clip_many_times(100_000, 2)  # so that the parent has workers, which the child does not
    x = tensor(np.ones(10**6))
    busy.start()
    has_begun.wait()
    for _ in range(5):
        if (child := os.fork()) == 0:
            os._exit(0 if pm.ops.squared_l2_norm([x]).item() == 10**6 else 1)
        assert os.waitpid(child, 0)[1] == 0
    has_forked.set()
    busy.join()


def interrupts():
    """After each Ctrl-C, all weights and their state have taken the same number of steps."""
    weights = [parameter(np.ones(50_000)) for _ in range(8)]
    groups = [{"params": weights[:4]}, {"params": weights[4:]}]
    optimizer = pm.optimizer.Adam(parameters=groups, grad_clip=pm.ClipGradByGlobalNorm(1))
    optimizer.step()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in np.random.default_rng(0).uniform(1e-4, 2e-3, 200):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay, 2)  # again, if Python swallows the first
            while True:
                optimizer.step()
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
            states = [optimizer.rule_state.of(each) for each in weights]
        [weight] = np.unique([values(each) for each in weights])
        [power] = {state["beta2_pow_acc"].item() for state in states}
    assert round(np.log(power) / np.log(0.999)) - 1 == round(-weight / 0.001) > 10


def freed(x):
    x._clear_data()
    return x


def with_gradient(gradient):
    return parameter(weight=[1, 2], main_grad=gradient)


ODD = [
    *(
        functools.partial(lambda same: same, each)
        for each in (None, -1, 0, 2, 2**70, 0.5, np.nan, "", "x/y/z", b"", len, object, {})
    ),
    lambda: np.ones((2, 64)),
    lambda: tensor(np.ones((2, 64))),
    lambda: tensor([3, 4], "bfloat16"),
    lambda: tensor(np.ones((0, 2))),
    lambda: tensor(1.0, "float64"),
    lambda: tensor(np.ones((4, 4)))[::-1, ::2],
    lambda: paddle.to_tensor([[1, 2]]),
    lambda: paddle.to_tensor([1j]),
    lambda: paddle.Tensor(),
    lambda: freed(tensor([1, 2])),
    lambda: freed(parameter([1, 2])),
    lambda: tensor([[1.0]]).to_sparse_coo(2),
    lambda: sparse_parameter([0], [1]),
    lambda: sparse_parameter([0], [1])._grad_ivar(),
    lambda: parameter([1, 2]),
    lambda: with_gradient(freed(tensor([1, 2]))),
    lambda: with_gradient(tensor([1, 2, 3])),
    lambda: with_gradient("text"),
    lambda: paddle.nn.Linear(2, 2),
    lambda: tiny_gpt2(n_layer=1, n_embd=4),
    lambda: pm.optimizer.SGD(parameters=[parameter([1])]),
    pm.Layout,
    pm.Layout,
]


def odd_value(choose, depth=0):
    kind = choose.random() * (1 + depth)
    if kind < 0.35:
        return choose.choice([list, tuple])(
            odd_value(choose, depth + 1) for _ in range(choose.randint(0, 2))
        )
    return {"params": odd_value(choose, depth + 1)} if kind < 0.4 else choose.choice(ODD)()


def stepping(name):
    def step(parameters):
        try:
            getattr(paddle.optimizer, name.replace("Muon", "AdamW"))(parameters=parameters)
        except (OSError, SystemError):  # Paddle has indexed a tensor that is not dense
            return
        except (AttributeError, AssertionError, LookupError, RuntimeError) as error:
            # From Paddle's constructor, which is ours too.
            if name == "Muon":  # which takes a model too
                return
            with pytest.raises(type(error), match=re.escape(str(error))):
                getattr(pm.optimizer, name)(parameters=parameters)
            return
        clip = pm.ClipGradByGlobalNorm(1)
        getattr(pm.optimizer, name)(parameters=parameters, grad_clip=clip).step()

    return step


def wrong_arguments():
    os.chdir(tempfile.mkdtemp(dir=sys.argv[2]))
    warnings.simplefilter("ignore")
    clip, model, layer = pm.ClipGradByGlobalNorm(1), tiny_gpt2(n_layer=1), pm.MoELayer(2, 2, 2)
    public = [
        getattr(each, name)
        for each in (pm, pm.ops, pm.sharding, pm.models)
        for name in each.__all__
    ]
    public += [
        clip,
        clip.attach,
        clip.get_l2_norm_pow,
        model.forward,
        layer.forward,
        pm.Layout.from_groups,
    ]
    public += [lambda p, g: clip([(p, g)]), lambda p, g: clip.get_l2_norm_pow([(p, g)])]
    public += [stepping(name) for name in pm.optimizer.__all__]
    choose, raised = random.Random(os.environ.get("SEED", "0")), 0
    for function in filter(callable, public):
        arguments = inspect.signature(function).parameters.values()
        needed = sum(each.default is each.empty for each in arguments)
        for _ in range(150):
            given = [odd_value(choose) for _ in range(needed + (choose.random() < 0.2))]
            print(function, list(map(type, given)), flush=True)
            try:
                function(*given)
            except (TypeError, ValueError, FileNotFoundError):
                raised += 1
    assert raised > 3000


@pytest.mark.parametrize("fault", [two_threads, fork, interrupts, wrong_arguments])
def test_it_neither_corrupts_nor_hangs_nor_crashes(fault, tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PADDLE_MOE_NUM_THREADS": "3",
    }
    command = [sys.executable, __file__, fault.__name__, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout[-500:] + result.stderr[-3000:]


def a_rank_leaves():
    clip = pm.ClipGradByGlobalNorm(1, layout=pm.Layout(ep=2))
    clip([])
    if clip.layout.rank == 1:
        os._exit(0)  # with no error, so that the launcher does not end the other rank for us
    clip([])


def test_when_a_rank_dies_the_others_end_with_an_error(tmp_path):
    code, text = ranks.finish(ranks.start(2, tmp_path, [__file__, "a_rank_leaves"]), tmp_path, 120)
    assert code not in (None, 0) and "all_reduce" in text, text
    causes = "Connection (reset|closed) by peer|Broken pipe|TIMEOUT"  # by when the rank has gone
    assert re.search(f"RuntimeError: .*gloo.*({causes})", text), text


if __name__ == "__main__":
    faulthandler.enable()
    paddle.set_device("cpu")
    globals()[sys.argv[1]]()
