"""Runs Triton's kernels without a GPU: in its interpreter, or through its compiler for Hopper."""

import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

SHARED_MEMORY = 227 * 1024  # the most that a block may have on sm_90


@pytest.fixture
def interpreter(monkeypatch):
    """Makes the kernels available for float16 on the CPU. Yields the names of those launched.

    Use it under the mark `fake_gpu`, which has half types, and where nothing has imported Triton
    for its compiler. `monkeypatch.delenv("TRITON_INTERPRET")` goes back to the fallback.
    """
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kind = importlib.import_module("triton.runtime.interpreter").InterpretedFunction
    launched, run = [], kind.run

    def noting(kernel, *arguments, **options):
        launched.append(kernel.__name__)
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(kind, "run", noting)
    return launched


def without_pytorch(*arguments, interprets=False):
    """What Python prints with these arguments, in a process that cannot import PyTorch."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "torch.py").write_text("raise ModuleNotFoundError('torch', name='torch')")
        variables = {"PYTHONPATH": os.pathsep.join([folder, *sys.path])}
        variables |= {"TRITON_INTERPRET": f"{interprets:d}", "CUDA_VISIBLE_DEVICES": ""}
        command, environment = [sys.executable, *arguments], os.environ | variables
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def compiled_for_hopper(function):
    """Calls a test module's function in a new process, where launches only compile for sm_90.

    It has plain CPU Paddle, where `paddle.empty` makes half types, and no kernel writes anything.
    Checks each kernel's shared memory, and gives its `name`, `shared` and `ptx`.
    """
    printed = without_pytorch("-m", __name__, function.__code__.co_filename, function.__name__)
    kernels = [SimpleNamespace(**each) for each in json.loads(printed.splitlines()[-1])]
    assert kernels and not [(e.name, e.shared) for e in kernels if e.shared > SHARED_MEMORY]
    return kernels


def _compile(path, name):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from paddle_moe.kernels import launch

    launch._driver = lambda: SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    kernels, run, found = [], JITFunction.run, dict(vars(driver))
    JITFunction.run = lambda *a, **k: kernels.append(run(*a, **k | {"warmup": True}))
    runpy.run_path(path)[name]()
    assert vars(driver) == found
    rows = [
        {"name": each.name, "shared": each.metadata.shared, "ptx": each.asm["ptx"]}
        for each in dict.fromkeys(kernels)
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    _compile(*sys.argv[1:])
