"""Each writer is stopped at every file operation, and its folder is still the old or the new."""

import errno
import multiprocessing
import os
import signal
import sys

import paddle
import pytest
import safetensors.numpy

import paddle_moe as pm
from paddle_moe.models import GPT2LMHeadModel
from paddle_moe.models.files import export
from support.decoders import load, tiny_decoder
from support.models import state_bits, tiny_gpt2

FORK = multiprocessing.get_context("fork")
EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink"}
NOT_REACHED = 7


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


class Checkpoints:
    def __init__(self, wait):
        self.wait, self.models = wait, [paddle.nn.Linear(2, 2) for _ in range(2)]

    def write(self, folder, which):
        saving = pm.save_checkpoint(
            folder, self.models[which], extras={"is": which}, wait=self.wait
        )
        return self.wait or saving.result()

    def read(self, folder):
        which = pm.load_checkpoint(folder, model := paddle.nn.Linear(2, 2))["is"]
        assert state_bits(model.state_dict()) == state_bits(self.models[which].state_dict())
        return which


class Exports:
    """The two differ in their config, their weights, their number of files and their tokenizer."""

    def __init__(self, models, load):
        self.models, self.load = models, load
        models[0].companions = {
            "tokenizer.json": b"old",
            "merges.txt": b"old",
            "additional_chat_templates/old.jinja": b"old",
        }
        models[1].companions = {"tokenizer.json": b"new", "generation_config.json": b"{}"}
        models[1].companions["tokenizer_config.json"] = b'{"vocab_file": "words/new.txt"}'
        models[1].companions["words/new.txt"] = b"new"

    def write(self, folder, which):
        usual, export.FILE_BYTES = export.FILE_BYTES, [1 << 30, 8000][which]
        try:
            self.models[which].save_pretrained(folder)
        finally:
            export.FILE_BYTES = usual

    def which_config(self, model):
        own = [
            each.config.to_dict().items() <= model.config.to_dict().items() for each in self.models
        ]
        return own.index(True)

    def read(self, folder):
        """What another program would find must be of that model too."""
        model = self.load(folder)
        which = self.which_config(model)
        assert state_bits(model.state_dict()) == state_bits(self.models[which].state_dict())
        assert model.companions == self.models[which].companions
        assert [
            (folder / "model.safetensors").exists(),
            any(e.exists() for e in folder.glob("model[-.]*[0-9x].*")),
        ] == [which == 0, which == 1]
        return which


WRITERS = {
    "checkpoint": lambda: Checkpoints(wait=True),
    "checkpoint without waiting": lambda: Checkpoints(wait=False),
    "decoder": lambda: Exports(
        [tiny_decoder("llama", n, num_hidden_layers=1, rms_norm_eps=n / 9) for n in (0, 1)], load
    ),
    "GPT-2": lambda: Exports(
        [tiny_gpt2(n, n_layer=1, n_positions=3 + n) for n in (0, 1)],
        GPT2LMHeadModel.from_pretrained,
    ),
}


def write_with_a_mishap(writer, folder, mishap, at):
    """In a process of its own, since a hook cannot be taken off. A full disk stays full."""
    count, real_save, real_fsync = 0, safetensors.numpy.save_file, os.fsync

    def operation(takes_room=True):
        nonlocal count
        count += 1
        if count == at or (count > at and takes_room and mishap is fill_the_disk):
            mishap()

    def listen(event, arguments):
        if event in EVENTS and any(str(each).startswith(str(folder)) for each in arguments[:2]):
            is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            is_reading or operation(event not in ("os.remove", "os.rmdir"))

    safetensors.numpy.save_file = lambda *a, **k: (operation(), real_save(*a, **k))
    os.fsync = lambda descriptor: (operation(), real_fsync(descriptor))
    sys.addaudithook(listen)
    try:
        writer.write(folder, 1)
    except (KeyboardInterrupt, OSError):
        os._exit(0)
    os._exit(NOT_REACHED if count < at else 0)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mishap", [kill, interrupt, fill_the_disk])
@pytest.mark.parametrize("kind", WRITERS)
def test_at_each_file_operation(tmp_path, kind, mishap, stride):
    writer, folder, seen = WRITERS[kind](), tmp_path / "folder", []
    writer.write(folder, 0)
    (folder / "notes.txt").write_text("mine")
    tidy = len(list(folder.rglob("*")))
    for at in range(1, 500, stride):
        process = FORK.Process(target=write_with_a_mishap, args=(writer, folder, mishap, at))
        process.start()
        process.join(60)
        assert process.exitcode in (NOT_REACHED, -signal.SIGKILL if mishap is kill else 0), at
        seen.append(writer.read(folder))
        writer.write(folder, 0)
        left = list(folder.rglob("*"))
        assert writer.read(folder) == 0  # so no file of the stopped writer passed for the user's
        assert len(left) == tidy and not any(each.is_symlink() for each in left), (at, left)
        if process.exitcode == NOT_REACHED:
            break
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1) and len(seen) * stride > 15
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_a_killed_export_does_not_take_over_the_users_tokenizer(tmp_path, stride):
    writer, plain = WRITERS["GPT-2"](), tiny_gpt2(n_layer=1)
    for at in range(1, 500, stride):
        (folder := tmp_path / str(at)).mkdir()
        (folder / "tokenizer.json").write_bytes(b"new")  # the very bytes that the model has
        process = FORK.Process(target=write_with_a_mishap, args=(writer, folder, kill, at))
        process.start()
        process.join(60)
        plain.save_pretrained(folder)
        assert (folder / "tokenizer.json").read_bytes() == b"new", at
        if process.exitcode == NOT_REACHED:
            break
    assert process.exitcode == NOT_REACHED and at > 15


@pytest.mark.parametrize("kind", ["decoder", "GPT-2"])
def test_a_load_beside_an_export_gets_one_model(tmp_path, kind):
    def keep_exporting():
        for number in range(40):
            writer.write(tmp_path, number % 2)

    writer, seen = WRITERS[kind](), set()
    writer.write(tmp_path, 0)
    (process := FORK.Process(target=keep_exporting)).start()
    while process.is_alive():
        model = writer.load(tmp_path)
        which = writer.which_config(model)
        assert state_bits(model.state_dict()) == state_bits(writer.models[which].state_dict())
        assert model.companions == writer.models[which].companions
        seen.add(which)
    assert process.exitcode == 0 and seen == {0, 1}


def test_a_file_system_without_links_takes_a_first_export_and_refuses_a_second(
    tmp_path, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    (writer := WRITERS["decoder"]()).write(tmp_path, 0)
    with pytest.raises(OSError, match="cannot be replaced all at once.*Write to a new folder"):
        writer.write(tmp_path, 1)
    assert writer.read(tmp_path) == 0
