import re
import sys
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest

from paddle_moe.kernels import launch
from support.tensors import tensor


@pytest.mark.parametrize(
    ("capability", "version", "reason"),
    [
        ((9, 0), "3.6.0", None),
        ((9, 0), "3.9.1+git0", None),
        ((9, 0), "3.5.1", "they need Triton 3.6 to 3.9, and this is 3.5.1"),
        ((9, 0), "3.10.0", "they need Triton 3.6 to 3.9, and this is 3.10.0"),
        ((9, 0), None, "Triton is not installed"),
        ((8, 0), "3.9.0", "they need a Hopper GPU, and this is sm_80"),
        ((10, 0), "3.9.0", "they need a Hopper GPU, and this is sm_100"),
    ],
)
def test_kernels_need_hopper_and_a_known_triton(monkeypatch, capability, version, reason):
    monkeypatch.setitem(sys.modules, "triton", version and SimpleNamespace(__version__=version))
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda _: capability)
    for name in ("_gpu_obstacle", "_triton_obstacle"):
        monkeypatch.setattr(launch, name, getattr(launch, name).__wrapped__)
    assert launch.obstacle(0) == reason


def test_the_gpu_extra_and_ci_have_those_versions():
    root, (oldest, newest) = Path(__file__).parents[2], launch.VERSIONS
    asked = set(re.findall(r'"(triton[^"]*)"', (root / "pyproject.toml").read_text())) - {
        "triton.*"
    }
    assert asked == {f"triton>=3.{oldest[1]},<3.{newest[1] + 1}"}
    assert f"triton==3.{oldest[1]}.*" in (root / ".ci/run").read_text()


@pytest.mark.fake_gpu
def test_the_cpu_has_kernels_only_in_the_interpreter_and_not_for_bfloat16(interpreter, monkeypatch):
    assert launch.is_available(tensor([1], "float16"))
    assert not launch.is_available(tensor([1], "bfloat16"))
    monkeypatch.delenv("TRITON_INTERPRET")
    assert not launch.is_available(tensor([1], "float16"))


def test_a_comparison_is_repeated_until_it_has_passed(monkeypatch):
    monkeypatch.setattr(launch, "_passed", set())
    for wrong in ([1, 2.1], [1, float("nan")], [[1, 2]]):
        with pytest.raises(RuntimeError, match="disagree on a sum"):
            launch.check_once("a sum", lambda wrong=wrong: [(tensor(wrong), [1, 2])], 0.01)
    launch.check_once("a sum", lambda: [(tensor([1, 2], "bfloat16"), [1, 2.001])], 0.01)
    launch.check_once("a sum", pytest.fail, 0.01)
