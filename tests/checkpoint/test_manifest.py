"""The manifest and the files are input: they load the right values, or change nothing."""

import json
import os
import shutil
from pathlib import Path
from random import Random

import paddle
import pytest

import paddle_moe as pm
from support.training import SAMPLE_EXTRAS, SAMPLES, everything, job, train


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1  # the first past the header
    file.write_bytes(content)


DAMAGE = {
    "missing": ("rank-00003", Path.unlink, "rank-00003.safetensors is missing"),
    "truncated": (
        "rank-00003",
        lambda f: os.truncate(f, 100),
        "rank-00003.safetensors has 100 bytes",
    ),
    "altered": ("rank-00003", flip_a_byte, "rank-00003.safetensors does not hold"),
    "no manifest": ("checkpoint", Path.unlink, "checkpoint.json is missing"),
    "cut manifest": (
        "checkpoint",
        lambda f: os.truncate(f, 100),
        "checkpoint.json is not valid JSON",
    ),
    "newer": (
        "checkpoint",
        lambda f: f.write_text(json.dumps(json.loads(f.read_bytes()) | {"version": 99})),
        "format version 99",
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("version", SAMPLES)
@pytest.mark.parametrize(("name", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named_on_all_ranks_and_nothing_changes(
    shared_path, version, name, damage, message
):
    layout = pm.Layout(ep=2)
    if layout.rank == 0:
        shutil.copytree(SAMPLES[version], shared_path, dirs_exist_ok=True)
        damage(next(shared_path.rglob(f"{name}.*")))
    model, optimizer = job(layout)
    train(model, optimizer, layout, [0])
    before = everything(model, optimizer)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pm.load_checkpoint(shared_path, model, optimizer)
    assert everything(model, optimizer) == before


@pytest.fixture(params=SAMPLES)
def manifest(request, tmp_path):
    return shutil.copytree(SAMPLES[request.param], tmp_path / "saved") / "checkpoint.json"


def loaded_from(folder):
    model, optimizer = job(pm.Layout(), seed=1)
    extras = pm.load_checkpoint(folder, model, optimizer)
    weights, state, rate = everything(model, optimizer)
    return weights, sorted(state.values()), rate, extras


FORMATTERS = {
    "sorted": lambda content: json.dumps(content, sort_keys=True, indent=4).encode(),
    "compact": lambda content: json.dumps(content, separators=(",", ":")).encode(),
    "Windows": lambda content: (
        json.dumps(content, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "UTF-16": lambda content: json.dumps(content, ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("formatter", FORMATTERS.values(), ids=FORMATTERS)
def test_a_reformatted_manifest_loads_and_is_replaced(manifest, formatter):
    expected = loaded_from(manifest.parent)
    manifest.write_bytes(formatter(json.loads(manifest.read_bytes())))
    assert loaded_from(manifest.parent) == expected
    pm.save_checkpoint(manifest.parent, *job(pm.Layout()), extras={"step": 4})
    assert loaded_from(manifest.parent)[-1] == {"step": 4}
    assert len(list(manifest.parent.glob("data-*"))) == 1


@pytest.mark.parametrize("prefix", ["../outside/", "{}/outside/"])
def test_a_file_outside_the_folder_is_neither_read_nor_deleted(manifest, tmp_path, prefix):
    [data] = manifest.parent.glob("data-*")
    moved = Path(shutil.move(data, tmp_path / "outside" / data.name))
    manifest.write_bytes(
        manifest.read_bytes().replace(b'"data-', f'"{prefix.format(tmp_path)}data-'.encode())
    )
    with pytest.raises(ValueError, match="is outside the checkpoint's folder"):
        loaded_from(manifest.parent)
    pm.save_checkpoint(manifest.parent, paddle.nn.Linear(1, 1))
    assert len(list(moved.glob("rank-*"))) == 4


def slots_of(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots_of(node[key])


def edit(content, random):
    """Fields are picked first, or nearly all edits would be of the many pieces."""
    # Version 1 has no digest, so nothing could tell another step or rate from the saved one.
    unchecked = ("extras", "scheduler") if content["version"] == 1 else ()
    field = random.choice([*content, *["tensors"] * 6])
    inner = isinstance(content[field], dict | list) and field not in unchecked
    node, key = random.choice([(content, field), *(slots_of(content[field]) if inner else ())])
    other, at = random.choice(list(slots_of(content["tensors"])))
    value, kind = node[key], random.randrange(6)
    if kind == 0:
        del node[key]
    elif kind == 1 and isinstance(node, dict):
        node[f"{key}x"] = node.pop(key)
    elif kind == 2 and isinstance(value, int | str | list):
        node[key] = value + random.choice([1, -1, 10**12]) if isinstance(value, int) else value * 2
    elif kind == 3 and field not in unchecked:
        node[key] = json.loads(json.dumps(other[at]))
    else:
        node[key] = random.choice(
            [None, True, -1, 0.5, "", "../x", [], [[]], *[{}] * (field != "extras")]
        )


def test_an_edited_manifest_loads_the_right_values_or_changes_nothing(manifest):
    def state():
        weights, kept, rate = everything(model, optimizer)
        return weights, sorted(kept.values()), rate

    original, expected = manifest.read_bytes(), loaded_from(manifest.parent)[:-1]
    random, refusals, before = Random(0), 0, None
    for _ in range(300):
        if before is None:
            model, optimizer = job(pm.Layout(), seed=1)
            train(model, optimizer, pm.Layout(), range(random.randrange(2)))
            before = state()
        content = json.loads(original)
        edit(content, random)
        manifest.write_text(json.dumps(content))
        try:
            assert pm.load_checkpoint(manifest.parent, model, optimizer) == SAMPLE_EXTRAS
        except (ValueError, FileNotFoundError) as error:
            assert str(manifest.parent) in str(error) and state() == before
            refusals += 1
        else:
            assert state() == expected
            before = None
    assert refusals > 200


def test_a_manifest_that_is_nested_without_end_is_refused(manifest):
    manifest.write_text("[" * 100_000)
    with pytest.raises(ValueError, match="not valid JSON"):
        loaded_from(manifest.parent)


def test_extras_come_back_as_they_were(tmp_path):
    extras = {"$": "float", "rate": 1.0, "best": float("inf"), "big": 2**70, "名": ["\n\ud800"]}
    model = paddle.nn.Linear(1, 1)
    pm.save_checkpoint(tmp_path, model, extras=extras)
    assert repr(pm.load_checkpoint(tmp_path, model)) == repr(extras)
    with pytest.raises(TypeError, match=r"extras\['bad'\] is a dict that JSON cannot hold"):
        pm.save_checkpoint(tmp_path, model, extras={"bad": {1: 2}})
    assert pm.load_checkpoint(tmp_path, model) == extras
