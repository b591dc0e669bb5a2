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
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): (
        path.read_text()
    )
    for path in (ROOT / "paddle_moe").rglob("*.py")
}
MODULES = {name: ast.parse(text) for name, text in SOURCES.items()}
# Private to the project, and open to all its parts.
SHARED = {"_by_parameter", "_checks", "_paddle", "_run_settings", "_shutdown", "_warnings"}
BASE = {"ops", "comm", "interop", "layout"}
MAY_IMPORT = {
    "__main__": {"_selfcheck", "ops"},
    "_selfcheck": {"ops"},
    "ops": {"_extension", "_C", "_threads"},
    "comm": {"ops"},
    "interop": {"comm", "ops"},
    "layout": BASE,
    "reduce": BASE,
    "clip": {*BASE, "reduce", "adaptive"},
    "optimizer": {*BASE, "reduce", "clip"},
    "paddleformers": {*BASE, "clip", "optimizer", "sharding"},
    "files": {"comm"},
    "sharding": {*BASE, "files"},
    "moe": {*BASE, "reduce", "sharding"},
    "models": {*BASE, "files", "reduce", "sharding", "moe"},
    "checkpoint": {*BASE, "files", "sharding"},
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


def others_private_names(tree):
    """As attributes, or as strings for getattr and its kin."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            owner, name = node.args[0], str(getattr(node.args[1], "value", ""))
        else:
            continue
        is_own = ast.unparse(owner) in ("self", "cls", "super()")
        is_documented = name in ("_replace", "_asdict", "_fields", "_exit")  # by Python
        if is_private(name) and not is_own and not is_documented:
            yield name


def modules_with(pattern):
    return {
        name.removeprefix("paddle_moe.") for name, t in SOURCES.items() if re.search(pattern, t)
    }


def test_imports_point_one_way():
    for module, tree in MODULES.items():
        part = part_of(module)
        allowed = MAY_IMPORT.get(part, set()) | {part} | (set() if part == "_paddle" else SHARED)
        assert not part or set(map(part_of, imported_modules(tree))) <= allowed, module
        assert not any(name.endswith("*") for name in imported_names(tree)), module


@pytest.mark.parametrize("unit", [str, part_of], ids=["modules", "parts"])
def test_imports_make_no_circle(unit):
    graph = defaultdict(set)
    for module, tree in MODULES.items():
        graph[unit(module)] |= set(map(unit, imported_modules(tree))) - {unit(module)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph) > 10


def test_no_object_reaches_into_the_underscore_names_of_another():
    """Outside _paddle, Paddle's appear only as hooks that a subclass overrides."""
    assert list(others_private_names(ast.parse("self._a, b._b, hasattr(c, '_c')"))) == ["_b", "_c"]
    for module, tree in MODULES.items():
        is_adapter = part_of(module) == "_paddle"
        assert is_adapter or not list(others_private_names(tree)), module
        for name in imported_names(tree):
            package, *path = name.split(".")
            if package == "paddle" and not is_adapter:
                assert path[:1] != ["base"] and not any(map(is_private, path)), (module, name)
            if package == "paddle_moe":
                assert not any(map(is_private, path[1:])), (module, name)


def test_only_interop_reads_the_stack():
    looks = r"_getframe|f_back|currentframe|inspect\.stack|stacklevel=|(?<!_)warnings\.warn\("
    assert modules_with(looks) == {"_paddle.callers"}
    users = {
        m for m, tree in MODULES.items() if "paddle_moe._paddle.callers" in imported_modules(tree)
    }
    assert users == {"paddle_moe.interop.context"}


def test_nothing_scans_the_heap():
    assert not modules_with(r"\bgc\b|__subclasses__|getweakrefs")


def test_no_parameter_has_its_class_swapped():
    """The mixin does that to the trainer's optimizer and clip."""
    assert modules_with(r"\.__class__(, [\w.]+)? = ") == {"optimizer.stock", "paddleformers"}


def test_only_interop_reads_marks():
    names = "is_distributed|is_expert|is_stacked|is_gate|is_norm|need_clip|is_firstly_shared|mp_moe"
    assert modules_with(rf'"({names})"|parameter\.({names})\b(?!,| =)') == {"interop.marks"}
    assert {part_of(f".{m}") for m in modules_with(r"marks\.read\(")} == {"interop", "layout"}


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
