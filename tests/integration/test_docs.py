"""The manual: its code runs, and its figures follow from the package."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe import paddleformers
from paddle_moe.layout.grid import Grid
from paddle_moe.optimizer.muon import schedule
from support import ranks
from support.tensors import needs_paddle_3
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


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    for module in (pm, pm.adaptive, pm.ops, pm.optimizer, pm.sharding, pm.models, paddleformers):
        assert [name for name in module.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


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


def test_the_bytes_on_paper():
    attention = 2 * 2048 * (32 + 4) * 128 + 2 * 128
    dense = 2 * 151936 * 2048 + 48 * (attention + 2 * 2048 + 2048 * 128) + 2048
    experts = 48 * 128 * 3 * 2048 * 768
    text = (ROOT / "docs/distributed-optimizer.md").read_text()
    assert f"{dense / 1e9:.2f} B dense parameters and {experts / 1e9:.2f} B in" in text
    rows = re.findall(r"^\| (\d+) \| (\d+) \| (\d+) \| (.*) \|$", text.replace(",", ""), re.M)
    assert len(rows) == 6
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
