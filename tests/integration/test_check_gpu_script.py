"""tools/check_gpu.sh, and what it asks of the tests that it runs, as far as a CPU can show."""

import ast
import os
import shlex
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

from support.slim_paddle import recording_kernels
from support.tensors import parameter, tensor

ROOT = Path(__file__).parents[2]
# It notes its command line. A sanitizer ends only once all six of them have started.
FAKE = """#!/usr/bin/env bash
echo "$(basename "$0") ${*@Q}" >>"$CALLS"
case "$(basename "$0") $*" in
  *"$FAILING"*) exit 1 ;;
  "python -m paddle_moe") echo "self-check on gpu:0: ok" ;;
  *device_count*) echo 1 ;;
  compute-sanitizer*) until [ "$(grep -c ^compute-sanitizer "$CALLS")" = 6 ]; do sleep 0.05; done ;;
esac
"""


@pytest.mark.parametrize(
    "use",
    [
        lambda x: paddle.zeros([2]),
        lambda x: paddle.eye(2),
        lambda x: x * 2,
        lambda x: x.detach().add_(x),
        lambda x: x.detach().__setitem__(..., tensor([[1, 2], [3, 4]])),
        lambda x: x.astype("float64"),
        lambda x: x.clear_gradient(),
        lambda x: x.detach().zero_(),
    ],
)
def test_paddles_kernels_are_noticed(use):
    with recording_kernels() as reached:
        x = parameter([[1, 2], [3, 4]])
        x.numpy(), paddle.empty([2]), paddle.matmul(x, x), x.clear_gradient(False)
    assert not reached
    with recording_kernels() as reached:
        use(parameter([[1, 2], [3, 4]]))
    assert reached


def test_what_only_a_gpu_can_run_calls_no_operator_of_paddles():
    """Those tests have no CPU case, in which the kernels that they reach would be recorded."""
    allowed = ("paddle.device.", "paddle.CPUPlace", "paddle.enable_static", "paddle.disable_static")
    checked = 0
    for path in (ROOT / "tests").rglob("test_*.py"):
        for node in ast.parse(path.read_text()).body:
            is_gpu_only = isinstance(node, ast.FunctionDef) and "gpu" in [
                each.arg for each in node.args.args
            ]
            if is_gpu_only and "paddle_kernels" not in ast.unparse(node):
                calls = (ast.unparse(e.func) for e in ast.walk(node) if isinstance(e, ast.Call))
                for call in calls:
                    method = call.rpartition(".")[2] if call.split(".")[0] != "ops" else ""
                    is_tensors = "." in call and callable(getattr(paddle.Tensor, method, None))
                    assert call.startswith(allowed) or not call.startswith("paddle."), call
                    assert not is_tensors or method == "tolist", call
                checked += 1
    assert checked


def run_check(folder, failing):
    for name in ("python", "pytest", "compute-sanitizer"):
        (folder / name).write_text(FAKE)
        (folder / name).chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "CALLS": folder / "calls"}
    variables |= {"FAILING": failing, "SECONDS_A_JOB": "20", "KERNELS_ONLY": ""}
    result = subprocess.run(
        [ROOT / "tools/check_gpu.sh"], env=os.environ | variables, capture_output=True, text=True
    )
    return result, (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize("is_slim", [False, True])
def test_the_check_does_more_where_paddle_is_whole(tmp_path, is_slim):
    result, calls = run_check(tmp_path, "arange" if is_slim else "nothing")
    assert result.returncode == 0, result.stdout
    assert any("train.py" in each or "gpu and paddle_kernels" in each for each in calls) != is_slim
    assert any("--without-paddle-kernels" in each for each in calls) == is_slim


@pytest.mark.parametrize("failing", ["racecheck", "real_text", "bfloat16", "kernels.py"])
def test_any_failure_fails_the_check(tmp_path, failing):
    assert run_check(tmp_path, failing)[0].returncode == 1


def test_every_script_of_the_check_exists():
    words = (ROOT / "tools/check_gpu.sh").read_text().split()
    scripts = [each for each in words if each.endswith(".py") and "{" not in each]
    assert scripts and all(list(ROOT.glob(each)) for each in scripts)


def collect(*arguments):
    command = [sys.executable, "-m", "pytest", "--collect-only", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return {line for line in result.stdout.splitlines() if line.startswith("tests/")}


@pytest.mark.slow
def test_the_check_runs_every_gpu_test_and_sanitizes_compact_state_and_muon(tmp_path):
    calls = [shlex.split(each) for each in run_check(tmp_path, "arange")[1]]
    selections = {tuple(each[each.index("pytest") + 1 :]) for each in calls if "pytest" in each}
    collected = {arguments: collect(*arguments) for arguments in selections}
    assert set().union(*collected.values()) == collect("-q", "-m", "gpu and not paddle_kernels")
    sanitized = str([tests for arguments, tests in collected.items() if "-k" in arguments])
    assert all(each in sanitized for each in ("self_check", "compact/", "muon/"))
