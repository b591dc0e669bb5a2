"""A save that did not happen never ends in exit code 0."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import paddle
import pytest

import paddle_moe as pm
from support import ranks

WAYS = ["at exit", "at exit, not waiting", "in a worker", "in a fork", "on a thread", "an export"]


def run(way, folder):
    command, path = [sys.executable, __file__, way, folder], os.pathsep.join(sys.path)
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("way", WAYS)
def test_a_save_happens_or_the_process_fails(tmp_path, way):
    (tmp_path / "a file").touch()
    failed = run(way, tmp_path / "a file/saved")
    assert failed.returncode == 1 and "Not a directory" in failed.stderr
    assert "other handlers have run" in failed.stdout
    assert run(way, tmp_path / "saved").returncode == 0 and list(tmp_path.glob("saved/c*.json"))


def test_a_failure_that_the_program_catches_is_its_own_affair(tmp_path):
    (tmp_path / "a file").touch()
    assert run("caught", tmp_path / "a file/saved").returncode == 0


def test_a_daemon_thread_that_is_cut_off(tmp_path):
    result = run("cut off", tmp_path)
    assert result.returncode == 1 and "in the middle of a save" in result.stderr


@pytest.mark.parametrize("prefix", [[], ranks.FAKE_GPU], ids=["gloo", "NCCL"])
def test_ranks_save_at_exit(tmp_path, prefix):
    launcher = ranks.start(
        2, tmp_path / "logs", [*prefix, __file__, "on ranks", tmp_path / "saved"]
    )
    code, logs = ranks.finish(launcher, tmp_path / "logs", 120)
    assert code == 0, logs
    pm.load_checkpoint(tmp_path / "saved", pm.MoELayer(4, 8, 4))


class NeverReady(paddle.nn.Layer):
    def state_dict(self):
        time.sleep(60)


def main(way, folder):
    def save(**options):
        pm.save_checkpoint(folder, model, **options)

    model = pm.MoELayer(4, 8, 4)
    atexit.register(print, "other handlers have run")
    if way == "on ranks":
        pm.shard_model(model, pm.Layout(ep=2))
        atexit.register(save)
    elif way.startswith("at exit"):
        atexit.register(save, wait=way == "at exit")
    elif way == "an export":
        config = pm.models.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
        atexit.register(pm.models.GPT2LMHeadModel(config).save_pretrained, folder)
    elif way == "caught":
        atexit.register(suppress_errors, save)
    elif way == "on a thread":
        threading.Thread(target=save).start()
    elif way == "cut off":
        threading.Thread(
            target=pm.save_checkpoint, args=(folder, NeverReady()), daemon=True
        ).start()
        time.sleep(0.5)
    elif way == "in a worker":
        worker = multiprocessing.get_context("fork").Process(target=save, kwargs={"wait": False})
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
    elif child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    else:
        save(wait=False)
        os._exit(0)


def suppress_errors(call):
    with suppress(OSError):
        call()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
