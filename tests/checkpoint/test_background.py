"""Saves that do not wait."""

import os
import subprocess
import sys
import threading

import paddle
import pytest

import paddle_moe as pm
from paddle_moe.files import tensor_files
from support.ranks import counting_collectives
from support.training import everything, job, train

on_ranks = pytest.mark.parametrize("ep", [1, pytest.param(2, marks=pytest.mark.ranks(2))])


@pytest.fixture
def gate(monkeypatch):
    """Files are written only once it is set."""
    event, write = threading.Event(), tensor_files.write
    monkeypatch.setattr(tensor_files, "write", lambda *a: event.wait(60) and write(*a))
    yield event
    event.set()


def loaded(folder, layout):
    model, optimizer = job(layout, seed=1)
    extras = pm.load_checkpoint(folder, model, optimizer)
    return comparable(model, optimizer), extras


def comparable(model, optimizer):
    weights, state, rate = everything(model, optimizer)
    return weights, sorted(state.values()), rate


@on_ranks
def test_training_goes_on_and_changes_nothing_in_what_is_saved(shared_path, gate, ep):
    layout, extras = pm.Layout(ep=ep), {"losses": [1]}
    train(*(own := job(layout)), layout, range(2))
    gate.set()
    pm.save_checkpoint(shared_path, *own)
    earlier, expected = (shared_path / "checkpoint.json").read_bytes(), comparable(*own)
    gate.clear()
    saving = pm.save_checkpoint(shared_path, *own, extras=extras, wait=False)
    train(*own, layout, range(2, 4))
    extras["losses"].append(2)
    assert not saving.done() and not saving.cancel()
    assert (shared_path / "checkpoint.json").read_bytes() == earlier
    threading.Timer(0.1, gate.set).start()
    assert loaded(shared_path, layout) == (expected, {"losses": [1]})  # which has waited
    assert saving.done() and saving.result() is None


@pytest.mark.ranks(2)
def test_the_background_makes_no_collective(shared_path, gate):
    saving = pm.save_checkpoint(shared_path, *job(pm.Layout(ep=2)), wait=False)
    with counting_collectives() as calls:
        gate.set()
        saving.result()
    assert calls == []


@on_ranks
@pytest.mark.parametrize("heard_by", ["result", "a save", "a load"])
def test_a_failure_on_one_rank_reaches_all_once(shared_path, monkeypatch, ep, heard_by):
    def fail(*_):
        raise OSError("The disk is full")

    layout = pm.Layout(ep=ep)
    pm.save_checkpoint(shared_path, *(own := job(layout)), extras={"step": 1})
    if layout.rank == ep - 1:
        monkeypatch.setattr(tensor_files, "write", fail)
    saving = pm.save_checkpoint(shared_path, *own, extras={"step": 2}, wait=False)
    calls = {"a save": pm.save_checkpoint, "a load": pm.load_checkpoint}
    with pytest.raises(OSError, match="The disk is full"):
        saving.result() if heard_by == "result" else calls[heard_by](shared_path, *own)
    assert (
        loaded(shared_path, layout)[1] == {"step": 1} and len(list(shared_path.glob("data-*"))) == 1
    )


@pytest.mark.parametrize("fails", [False, True])
def test_the_end_of_the_process_waits_and_reports(tmp_path, fails):
    command, path = [sys.executable, __file__, tmp_path, str(fails)], os.pathsep.join(sys.path)
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, timeout=120
    )
    assert (done.returncode, b"has failed: The disk is full" in done.stderr) == (fails, fails)
    assert (tmp_path / "checkpoint.json").exists() != fails


def write_after_the_end(*arguments, write=tensor_files.write):
    threading.main_thread().join(60)
    if sys.argv[2] == "True":
        raise OSError("The disk is full")
    write(*arguments)


if __name__ == "__main__":
    tensor_files.write = write_after_the_end
    pm.save_checkpoint(sys.argv[1], paddle.nn.Linear(2, 2), wait=False)
