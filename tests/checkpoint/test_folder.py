"""Whatever happens to a save, its folder holds one whole checkpoint."""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time
from random import Random

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_moe as pm
from paddle_moe.comm import store_barrier
from paddle_moe.files import tensor_files
from support import ranks
from support.training import SAMPLES, job

FORK = multiprocessing.get_context("fork")  # a new interpreter would take seconds each time
ROUNDS = [12, pytest.param(100, marks=pytest.mark.slow)]


@pytest.fixture
def model():
    return paddle.nn.Linear(512, 512)


def save(folder, model, number):
    for each in model.parameters():
        each.set_value(np.full(each.shape, number, "float32"))
    pm.save_checkpoint(folder, model, extras={"number": number})


def number_in(folder, model):
    number = pm.load_checkpoint(folder, model)["number"]
    assert all((each.numpy() == number).all() for each in model.parameters())
    return number


def start(function, *arguments):
    process = FORK.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


def data_folders(folder):
    return len(list(folder.glob("data-*")))


def keep_saving(folder, model, first):
    for number in itertools.count(first):
        save(folder, model, number)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_two_jobs_take_turns(tmp_path, model, rounds):
    def save_after(together, delay, number):
        together.wait(60)
        time.sleep(delay)
        save(tmp_path, model, number)

    random = Random(0)
    for first in range(0, 2 * rounds, 2):
        together, numbers = FORK.Barrier(2), (first, first + 1)
        jobs = [start(save_after, together, random.uniform(0, 0.005), each) for each in numbers]
        assert list(map(exit_code, jobs)) == [0, 0]
        assert number_in(tmp_path, model) in numbers and data_folders(tmp_path) == 1


@pytest.mark.parametrize("rounds", ROUNDS)
def test_a_kill_at_any_moment_leaves_a_checkpoint_and_no_pile(tmp_path, model, rounds):
    random, number, interrupted = Random(0), 0, 0
    save(tmp_path, model, number)
    for _ in range(rounds):
        known, process = set(tmp_path.iterdir()), start(keep_saving, tmp_path, model, number + 1)
        while set(tmp_path.iterdir()) == known and process.is_alive():
            time.sleep(0.001)
        time.sleep(random.uniform(0, 0.04))
        process.kill()
        assert exit_code(process) == -signal.SIGKILL
        before, number = number, number_in(tmp_path, model)
        assert number >= before and data_folders(tmp_path) <= 2
        interrupted += data_folders(tmp_path) == 2
    save(tmp_path, model, -1)
    assert interrupted and number_in(tmp_path, model) == -1 and data_folders(tmp_path) == 1


def test_a_load_beside_a_job_that_saves_gets_a_whole_checkpoint(tmp_path, model):
    def save_with_pauses():
        for number in range(1, 15):
            save(tmp_path, model, number)
            time.sleep(0.03)

    save(tmp_path, model, 0)
    process, seen = start(save_with_pauses), []
    while process.is_alive():
        seen.append(number_in(tmp_path, model))
    assert exit_code(process) == 0 and seen == sorted(seen)


def test_a_full_disk_leaves_the_last_checkpoint_and_nothing_else(tmp_path, model):
    def save_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(OSError, match="Could not write .*rank-00000"):
            save(tmp_path, model, 2)

    save(tmp_path, model, 1)
    before = set(tmp_path.rglob("*"))
    assert exit_code(start(save_without_room)) == 0
    assert set(tmp_path.rglob("*")) == before and number_in(tmp_path, model) == 1


@pytest.mark.parametrize("content", [b"", b"\n", b'{\n "form', b"\0" * 9])
def test_a_save_over_a_manifest_that_was_cut_short(tmp_path, model, content):
    (tmp_path / "checkpoint.json").write_bytes(content)
    save(tmp_path, model, 1)
    assert number_in(tmp_path, model) == 1


def test_only_what_a_save_has_written_is_deleted(tmp_path, model):
    save(tmp_path, model, 1)
    [data] = tmp_path.glob("data-*")
    copy = shutil.copytree(data, tmp_path / f"data-{'0' * 32}")
    own = [data / "notes.txt", tmp_path / "notes.txt", copy / "rank-00000.safetensors"]
    for each in own:
        each.touch()
    for number in (2, 3):
        save(tmp_path, model, number)
    assert all(each.exists() for each in own) and list(data.iterdir()) == own[:1]
    (tmp_path / "checkpoint.json").write_text("{}")
    with pytest.raises(FileExistsError, match="not a paddle_moe checkpoint"):
        save(tmp_path, model, 4)


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_the_umask_decides_who_may_read(tmp_path, model, umask):
    before = os.umask(umask)
    try:
        save(tmp_path / "saved", model, 1)
    finally:
        os.umask(before)
    for each in tmp_path.rglob("*"):
        assert each.stat().st_mode & 0o777 == (0o777 if each.is_dir() else 0o666) & ~umask, each


def launch(tmp_path, function):
    folder, logs = shutil.copytree(SAMPLES[1], tmp_path / "checkpoint"), tmp_path / "logs"
    launcher = ranks.start(2, logs, [__file__, function.__name__, folder])
    return folder, *ranks.finish(launcher, logs, 200)


def test_a_rank_killed_while_saving_ends_the_job_and_leaves_the_last_checkpoint(tmp_path):
    folder, code, text = launch(tmp_path, die_while_writing)
    assert code not in (None, 0) and "Rank 1 dies" in text, text
    model, optimizer = job(pm.Layout())
    assert pm.load_checkpoint(folder, model, optimizer)["step"] == 3
    pm.save_checkpoint(folder, model, optimizer)
    assert data_folders(folder) == 1


@pytest.mark.slow
def test_a_slow_rank_is_waited_for(tmp_path):
    folder, code, text = launch(tmp_path, write_slowly)
    assert code == 0, text
    assert pm.load_checkpoint(folder, *job(pm.Layout()))["step"] == 4


def die_while_writing(path, arrays):
    path.write_bytes(b"cut short")
    print("Rank 1 dies", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def write_slowly(path, arrays, write=tensor_files.write):
    """For longer than gloo would wait, and than a rank may be silent."""
    time.sleep(35)
    write(path, arrays)


if __name__ == "__main__":
    saved = job(pm.Layout(ep=2))
    store_barrier.PATIENCE = 10
    if dist.get_rank() == 1:
        tensor_files.write = globals()[sys.argv[1]]
    pm.save_checkpoint(sys.argv[2], *saved, extras={"step": 4})
