"""The shape of the source: what may import what, and who may touch private names."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

from paddle_moe import _selfcheck

ROOT = Path(__file__).parents[1]
NATIVE = ROOT / "custom_ops"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "paddle_moe").rglob("*.py")
}
SHARED = {"_checks", "_paddle", "_warnings"}  # private to the project, and open to all its parts
MAY_IMPORT = {
    "__main__": {"_selfcheck", "ops"},
    "_selfcheck": {"ops"},
    "checkpoint": {"sharding", "parallel"},
    "clip": {"adaptive", "parallel", "ops"},
    "groups": {"parallel"},
    "models": {"moe", "sharding", "parallel"},
    "moe": {"sharding", "parallel", "ops"},
    "ops": {"_extension", "_C", "_threads"},
    "optimizer": {"clip", "parallel", "ops"},
    "paddleformers": {"clip", "optimizer", "parallel"},
    "parallel": {"ops"},
    "sharding": {"parallel", "ops"},
}


def part_of(module):
    return module.partition(".")[2].partition(".")[0]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imported_names(tree):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + each.name for each in node.names)


def imported_modules(tree):
    ours = (name for name in imported_names(tree) if name.startswith("paddle_moe"))
    found = {
        name if name in {*MODULES, "paddle_moe._C"} else name.rpartition(".")[0] for name in ours
    }
    return found - {"paddle_moe"}


def private_names_used(tree):
    """As attributes, or as strings for getattr and its kin."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name):
                yield name


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
                yield node.attr


def test_imports_point_one_way():
    for module, tree in MODULES.items():
        part = part_of(module)
        allowed = MAY_IMPORT.get(part, set()) | SHARED | {part}
        assert not part or set(map(part_of, imported_modules(tree))) <= allowed, module


@pytest.mark.parametrize("unit", [str, part_of], ids=["modules", "parts"])
def test_imports_make_no_circle(unit):
    graph = defaultdict(set)
    for module, tree in MODULES.items():
        graph[unit(module)] |= set(map(unit, imported_modules(tree))) - {unit(module)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph) > 10


def test_no_part_uses_the_private_names_of_another_or_of_paddle():
    """Outside _paddle, Paddle's private names appear only as hooks that a subclass overrides."""
    defined = defaultdict(lambda: {"_replace", "_asdict", "_fields"})
    for module, tree in MODULES.items():
        defined[part_of(module)].update(names_defined(tree))
    for module, tree in MODULES.items():
        if (part := part_of(module)) == "_paddle":
            continue
        assert set(private_names_used(tree)) <= defined[part], module
        for name in imported_names(tree):
            package, *path = name.split(".")
            assert not name.startswith("paddle.base"), module
            if package == "paddle" or (package == "paddle_moe" and path[:1] != [part]):
                assert not any(map(is_private, path[package == "paddle_moe" :])), (module, name)


def test_one_module_looks_up_the_stack():
    looks = re.compile(r"_getframe|f_back|currentframe|inspect\.stack|stacklevel=|warnings\.warn\(")
    sources = (ROOT / "paddle_moe").rglob("*.py")
    found = [p.name for p in sources if looks.search(p.read_text().replace("_warnings.warn(", ""))]
    assert found == ["callers.py"]


@pytest.mark.parametrize("folder", ["core", "cpu", "cuda"])
def test_kernels_include_neither_paddle_nor_each_other(folder):
    foreign = "py|Py" if folder == "cuda" else "py|Py|cuda"
    for path in (NATIVE / folder).iterdir():
        text = path.read_text()
        assert set(re.findall(r'#include "(\w+)/', text)) <= {"core", folder}, path
        assert not re.search(rf"#include <({foreign})", text), path


def test_only_compat_reaches_into_internals():
    internals = re.compile(r"\b_Py|ma_version_tag|holder_|egr::|TensorObject|GetAllocator")
    sources = [path for path in NATIVE.rglob("*.*") if internals.search(path.read_text())]
    assert {path.parent.name for path in sources} == {"compat"}


def test_the_self_check_knows_every_cuda_kernel():
    text = "".join(path.read_text() for path in (NATIVE / "cuda").iterdir())
    kernels = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", text)
    assert len(kernels) == text.count("__global__")
    assert set(kernels) == {name for names in _selfcheck.CHECKS.values() for name in names}
