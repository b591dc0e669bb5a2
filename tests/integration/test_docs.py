"""The manual: its code runs, and its figures follow from the package."""

import doctest
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import launch
import paddle_moe as pm
from paddle_moe import _extension, paddleformers
from paddle_moe.layout.grid import Grid
from paddle_moe.optimizer.muon import schedule
from support import ranks
from support.ranks import mine
from support.tensors import needs_paddle_3, parameter
from support.trainers import with_paddleformers

ROOT = Path(__file__).parents[2]


def test_docstring_examples():
    modules = [each.name for each in pkgutil.walk_packages(pm.__path__, "paddle_moe.")]
    results = [
        doctest.testmod(
            importlib.import_module(name), extraglobs={"paddle": paddle, "np": np, "pm": pm}
        )
        for name in modules
    ]
    assert sum(each.failed for each in results) == 0 < sum(each.attempted for each in results)


def test_the_reference_has_every_public_name():
    """Sphinx leaves out what has no docstring."""
    text = (ROOT / "docs/reference.md").read_text()
    for module in (pm, pm.adaptive, pm.ops, pm.optimizer, pm.sharding, pm.models, paddleformers):
        assert f".. automodule:: {module.__name__}\n" in text
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_the_manual_stays_short_and_the_readme_links_every_page():
    pages, readme = list((ROOT / "docs").glob("*.md")), (ROOT / "README.md").read_text()
    assert len(pages) <= 14 and sum(len(each.read_text().split()) for each in pages) <= 17_000
    assert [each.name for each in pages if f"(docs/{each.name}" not in readme] == []


def scripts():
    """Python blocks run in order, as one script. A comment begins another, and says how it runs."""
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for index, text in enumerate(re.split(r"(?=<!-- The tests run this )", path.read_text())):
            how = re.match(r"<!-- The tests run this \w+(?: on (\d) ranks)?(?: with (\w+))?", text)
            count, launch = how.groups() if how else (None, None)
            apart = [] if launch in (None, "downloads", "fake_gpu") else [launch]
            marks = [pytest.mark.ranks(int(count), *apart)] if count else []
            downloads = how is not None and "downloads" in text.partition("\n")[0]
            marks += [pytest.mark.slow, pytest.mark.pretrained] * downloads
            marks += [pytest.mark.fake_gpu] * (launch == "fake_gpu")
            marks += {"mesh": [needs_paddle_3], "PaddleFormers": with_paddleformers}.get(launch, [])
            if code := "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)):
                yield pytest.param(code, id=f"{path.name}-{index}", marks=marks)


def test_no_code_escapes_by_its_label():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        assert set(re.findall(r"^```(\w+)", page.read_text(), re.M)) <= {"python", "sh"}, page.name


@pytest.mark.parametrize("code", list(scripts()))
def test_the_code_in_the_docs_runs(code, shared_path, monkeypatch):
    monkeypatch.chdir(shared_path)
    ranks.forget_fleet()
    exec(compile(code, "page", "exec"), {})


def commands():
    """The lines of the shell blocks, by page."""
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for block in re.findall(r"```sh\n(.*?)```", path.read_text(), re.DOTALL):
            joined = block.replace("\\\n", "")
            lines = [each.partition(" #")[0].strip() for each in joined.splitlines()]
            marks = [pytest.mark.slow] * ("python" in block)
            marks += [pytest.mark.pretrained] * ("--pretrained" in block)
            yield pytest.param(lines, id=path.name, marks=marks)


@pytest.mark.parametrize("lines", list(commands()))
def test_the_commands_in_the_docs_run(lines, tmp_path):
    """The example takes two short steps. CI itself runs `make` and `pip install`."""
    of_ci = "".join((ROOT / each).read_text() for each in (".ci/run", "tools/check_packaging.sh"))
    for folder in ("examples", "tools", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "book.txt").write_text("Paddles pull canoes across quiet purple lakes. " * 40)
    variables = launch.environment() | {"MASTER": f"127.0.0.1:{launch.free_port()}"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    del variables["CUDA_VISIBLE_DEVICES"]  # whose empty list Paddle's launcher takes for one GPU
    for line in lines:
        if not line.startswith("python"):
            assert line.removeprefix('pip install ".') in of_ci, line
            continue
        line += " --steps 2 --batch 2 --length 16" * ("train.py" in line)
        nodes = [
            subprocess.Popen(["timeout", "300", "sh", "-c", line], cwd=tmp_path, env=variables)
            for _ in range(2 if "--nnodes 2" in line else 1)
        ]
        assert [each.wait() for each in nodes] == [0] * len(nodes), line
        assert list(tmp_path.glob("runs/**/checkpoint.json"))


def without_extension(patch):
    patch.setattr(importlib.util, "find_spec", lambda _: None)
    _extension.load()


def with_another_paddle(patch):
    patch.setattr(_extension, "build_name", lambda: "another Paddle")
    _extension.load()


def step_of(weight, clip=None, reduces=False):
    (weight * mine(1.0, 2.0)).sum().backward()
    if reduces:
        pm.sync_gradients([weight], pm.Layout(ep=2))
    paddle.optimizer.SGD(1.0, [weight], grad_clip=clip).step()


def declared_weight():
    experts = paddle.nn.LayerList([paddle.nn.Linear(2, 2)])
    return pm.sharding.declare_experts(experts, pm.Layout(ep=2))[0].weight


def marked_by_hand():
    return paddle.nn.ParameterList([parameter(weight=[1], is_expert=True)])


MISTAKES = [
    without_extension,
    with_another_paddle,
    lambda _: pm.Layout(ep=4),
    lambda _: pm.shard_model(paddle.nn.Linear(2, 2), pm.Layout()),
    lambda _: step_of(parameter(weight=[mine(1, 2)]), reduces=True),
    lambda _: step_of(parameter(weight=[1]), pm.ClipGradByGlobalNorm(1, layout=pm.Layout(tp=2))),
    lambda _: step_of(declared_weight(), pm.ClipGradByGlobalNorm(1)),
    lambda _: step_of(marked_by_hand()[0], pm.ClipGradByGlobalNorm(1)),
    lambda _: step_of(declared_weight(), paddle.nn.ClipGradByGlobalNorm(1), reduces=True),
    lambda _: pm.save_checkpoint("unwritten", marked_by_hand(), layout=pm.Layout(ep=2)),
]


@pytest.mark.ranks(2)
def test_the_ten_errors_have_that_text(monkeypatch):
    table = (ROOT / "docs/errors.md").read_text().partition("## Warnings")[0]
    ranks.forget_fleet()
    for text, mistake in zip(re.findall(r"^\| `(.*?)` \|", table, re.M), MISTAKES, strict=True):
        errors = (ImportError, RuntimeError, TypeError, ValueError)
        with monkeypatch.context() as patch, pytest.raises(errors, match=re.escape(text)):
            mistake(patch)


def test_the_bytes_on_paper():
    attention = 2 * 2048 * (32 + 4) * 128 + 2 * 128
    dense = 2 * 151936 * 2048 + 48 * (attention + 2 * 2048 + 2048 * 128) + 2048
    experts = 48 * 128 * 3 * 2048 * 768
    text = (ROOT / "docs/layouts.md").read_text()
    assert f"{dense / 1e9:.2f} B dense parameters and {experts / 1e9:.2f} B in" in text
    rows = re.findall(r"^\| (\d+) \| (\d+) \| (\d+) \| (.*) \|$", text.replace(",", ""), re.M)
    assert len(rows) == 5
    for world, ep, sharding, figures in rows:
        grid = Grid.of_degrees(int(world), 1, 1, int(ep), 1, int(sharding))
        held = np.array([dense, experts / int(ep)]) / 1e9
        slices = np.array([len(grid.zero_parts(expert)[0]) for expert in (False, True)])
        replicas = np.array([grid.degree("dp"), grid.degree("expert_dp")])
        kept, sent = (
            held @ (6 + 12 / slices),
            held @ (np.where(slices > 1, 6, 8) * (1 - 1 / replicas)),
        )
        compact = held @ (6 + 6 / slices)
        assert figures == f"{held.sum():.2f} B | {kept:.1f} GB | {compact:.1f} GB | {sent:.1f} GB"


def test_the_estimate_for_muon():
    shapes = [(2048, 4096), (512, 2048)] * 2 * 48 + [(768, 2048)] * 3 * 128 * 48
    work = 5 * 2 * sum(map(schedule.cost_of, shapes)) / 1e12
    text = " ".join((ROOT / "docs/benchmarks.md").read_text().split())
    assert f"{len(shapes):,} matrices take {work:.0f} TFLOP in bfloat16, or {work / 64:.1f}" in text
    assert f"takes 40.9 ms for 11.0 TFLOP, so that is {work / 64 * 40.9 / 11:.0f} ms" in text


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
