"""The launcher, the build and the scripts, as far as a machine without a GPU can show them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

import compare_runs
import launch
from paddle_moe._paddle.runtime import HOST, current_device
from paddle_moe.comm import collectives
from support.tensors import needs_paddle_3

ROOT = Path(__file__).parents[2]


def run(*command, cwd=ROOT, **environment):
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, **options)


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_two_ranks_start_on_gloo_where_one_gpu_is_visible(tmp_path):
    (tmp_path / "job.py").write_text(
        "import paddle, paddle_moe\n"
        "world = paddle_moe.Layout().world\n"
        "print(world.nranks, world.backend.lower(), paddle.get_device())\n"
    )
    result = run(
        sys.executable, launch.__file__, "2", "job.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES="0"
    )
    assert result.returncode == 0 and "2 gloo cpu" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(("release", "warns"), [("11.2", False), ("12.4", True)])
def test_an_nvcc_of_a_newer_major_version_than_paddles(tmp_path, release, warns):
    """With a Paddle of one file, and compilers that do nothing."""
    shutil.copy(ROOT / "setup.py", tmp_path)
    shutil.copytree(ROOT / "custom_ops", tmp_path / "custom_ops")
    version = "full_version = '3.0.0'\ncommit = 'abc'\ncuda_version = '11.8'"
    program(tmp_path / "site/paddle/version/__init__.py", version)
    program(tmp_path / "site/paddle/__init__.py", "")
    program(tmp_path / "bin/nvcc", f"echo 'sm_80, release {release},'")
    stand_ins = {"PYTHONPATH": str(tmp_path / "site"), "CUDA_HOME": str(tmp_path), "CXX": "true"}
    result = run(sys.executable, "setup.py", "build_ext", cwd=tmp_path, **stand_ins)
    assert result.returncode == 0, result.stderr
    assert ("nvcc is of CUDA 12, but Paddle was built with CUDA 11.8" in result.stderr) == warns


def test_python_3_14_is_refused_at_install():
    from importlib.metadata import metadata

    from packaging.specifiers import SpecifierSet

    versions = SpecifierSet(metadata("paddle-moe")["Requires-Python"])
    assert "3.13.1" in versions and "3.14.0" not in versions


def test_messages_lie_where_the_backend_needs_them(monkeypatch):
    monkeypatch.setenv("FLAGS_selected_gpus", "3")  # as the launcher does

    class Group:
        backend = "NCCL"

    assert collectives.wire_device(Group) == (3 if paddle.is_compiled_with_cuda() else -1)
    Group.backend = "GLOO"
    assert collectives.wire_device(Group) == HOST


@needs_paddle_3
def test_the_current_device_is_read_where_pir_does_not_hide_it():
    paddle.enable_static()
    try:
        assert type(paddle.base.framework._current_expected_place()) is paddle.base.core.Place
        assert isinstance(paddle.base.framework._current_expected_place_(), paddle.CPUPlace)
        assert current_device() == HOST
    finally:
        paddle.disable_static()


@pytest.mark.parametrize("parts_at", [3, 8, 11])
def test_comparing_runs(tmp_path, capsys, parts_at):
    for name, off in [("one", 0), ("other", 0.01)]:
        norms = [(step, 1 + off * (step >= parts_at)) for step in range(1, 11)]
        lines = [f'{{"step": {step}, "loss": 2, "norm": {norm}}}\n' for step, norm in norms]
        (tmp_path / name).mkdir()
        (tmp_path / name / "log.jsonl").write_text("".join(lines))
    if parts_at == 3:
        with pytest.raises(SystemExit, match="first 2 of 10"):
            compare_runs.main(tmp_path / "one", tmp_path / "other")
    else:
        compare_runs.main(tmp_path / "one", tmp_path / "other")
        assert f"first {parts_at - 1} of 10" in capsys.readouterr().out
