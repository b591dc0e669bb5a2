"""The package as a whole: how it loads, and what it keeps of earlier releases."""

import os
import shutil
import subprocess
import sys
from math import prod
from pathlib import Path

import paddle
import pytest

import paddle_moe as pm
from paddle_moe import _selfcheck, _threads
from paddle_moe._paddle import runtime
from support.tensors import HAS_GPU
from workloads import WORKLOADS

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=120
    )


def test_the_self_check_passes_outside_the_checkout(tmp_path):
    result = python("-m", "paddle_moe", cwd=tmp_path)
    assert result.returncode == 0 and "self-check on cpu: ok" in result.stdout, result.stderr
    assert "Triton's kernels: not in use (they need a Hopper GPU)" in result.stdout or HAS_GPU
    assert f"vector path: {pm.ops.vector_paths()[0]}" in result.stdout


def test_the_self_check_names_a_kernel_that_is_off(monkeypatch):
    real = pm.ops.scale_

    def off_in_float16(tensors, factor):
        is_off = pm.ops.get_vector_path() != "portable" and tensors[0].dtype == paddle.float16
        real(tensors, -0.31 if is_off else factor)

    if pm.ops.get_vector_path() == "portable":
        pytest.skip("this processor has no other loops")
    monkeypatch.setattr(pm.ops, "scale_", off_in_float16)
    assert _selfcheck.failures(paddle.CPUPlace()) == ["norm and scale in float16"]


def test_one_filter_turns_our_warnings_into_errors(tmp_path):
    script = """
import paddle, paddle_moe
paddle_moe.ClipGradByGlobalNorm(1)([(paddle.zeros([1]), paddle.to_tensor([float("nan")]))])
"""
    result = python("-W", "error:::paddle_moe", "-c", script, cwd=tmp_path)
    assert result.returncode == 1 and "\nRuntimeWarning: The gradient of" in result.stderr


def test_importing_patches_nothing_and_needs_no_extra(tmp_path):
    script = """
import sys, paddle
kinds = [paddle, paddle.Tensor, paddle.nn.clip, paddle.nn.Layer, paddle.optimizer.Optimizer,
         paddle.optimizer.AdamW, paddle.nn.clip.ClipGradBase, paddle.distributed]
before = [dict(vars(kind)) for kind in kinds]
sys.modules.update(dict.fromkeys(["safetensors", "ml_dtypes", "huggingface_hub", "tokenizers"]))
import paddle_moe
assert "triton" not in sys.modules
assert all(vars(kind)[name] is old[name] for kind, old in zip(kinds, before) for name in vars(kind))
paddle_moe.save_checkpoint("saved", paddle.nn.Linear(1, 1))
"""
    assert 'pip install ".[models]"' in python("-c", script, cwd=tmp_path).stderr


def test_another_paddle_gets_the_rebuild_command(tmp_path):
    shutil.copytree(Path(pm.__file__).parent, tmp_path / "paddle_moe")
    [library] = (tmp_path / "paddle_moe").glob(f"_C.cpython-3{sys.version_info.minor}*.so")
    library.write_bytes(b"paddle_moe built for <Paddle 9.9.9>")  # loading this would fail otherwise
    message = python("-c", "import paddle_moe", cwd=tmp_path).stderr
    assert f"built for Paddle 9.9.9, but Paddle {paddle.__version__}" in message
    assert "pip install --no-build-isolation" in message


@pytest.mark.skipif(bool(pm.ops.CUDA_ARCHS), reason="built with CUDA")
def test_a_gpu_in_a_build_without_cuda():
    with pytest.raises(RuntimeError, match="on gpu:0, but paddle_moe was built without CUDA"):
        pm.ops._C.norm_power([], pm.ops.Order.L2, False, 0, False)


def test_the_default_number_of_threads(monkeypatch):
    monkeypatch.delenv("PADDLE_MOE_NUM_THREADS", raising=False)
    alone = _threads.default_count()
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", "2")
    assert 1 <= alone <= len(os.sched_getaffinity(0)) and _threads.default_count() == max(
        1, alone // 2
    )
    monkeypatch.setenv("PADDLE_MOE_NUM_THREADS", "5")
    assert _threads.default_count() == 5
    monkeypatch.setenv("PADDLE_MOE_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="PADDLE_MOE_NUM_THREADS is 'many'"):
        _threads.default_count()


def test_the_workloads_have_their_models_sizes():
    sizes = {
        name: (len(shapes), float(f"{sum(map(prod, shapes)):.3g}"))
        for name, shapes in WORKLOADS.items()
    }
    assert sizes == {
        "gpt2": (148, 124e6),
        "gpt2-xl": (580, 1.56e9),
        "moe-ep8": (2739, 5.16e9),
        "moe-fine": (3000, 197e6),
        "tiny": (10_000, 2.56e6),
        "stacked": (108, 1.14e9),
        "unaligned": (600, 780e6),
    }


@pytest.mark.parametrize(
    ("major", "capability", "expected"),
    [("2", (9, 0), True), ("2", (12, 0), True), ("2", (8, 0), False), ("3", (9, 0), False)],
)
def test_a_paddle_without_kernels_for_the_gpu_is_named(monkeypatch, major, capability, expected):
    monkeypatch.setattr(paddle.version, "major", major)
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda _: capability)
    assert runtime.lacks_kernels_for(0) == expected and not runtime.lacks_kernels_for(runtime.HOST)
