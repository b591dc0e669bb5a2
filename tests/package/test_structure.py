"""The shape of the source: what may import what, and who may touch private names."""

import ast
import graphlib
import re
import sys
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import paddle
import pytest

import paddle_moe as pm
from paddle_moe import _selfcheck

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "custom_ops"
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): (
        path.read_text()
    )
    for path in (ROOT / "paddle_moe").rglob("*.py")
}
MODULES = {name: ast.parse(text) for name, text in SOURCES.items()}
# Private to the project, and open to all its parts.
SHARED = {each.stem for each in (ROOT / "paddle_moe").glob("_[a-z]*")} - {"_selfcheck"}
BASE = {"ops", "comm", "layout"}
MAY_IMPORT = {
    "__main__": {"_selfcheck", "ops", "kernels"},
    "_selfcheck": {"ops", "kernels"},
    "kernels": set(),
    "ops": {"_C"},
    "comm": {"ops"},
    "layout": BASE,
    "reduce": BASE,
    "clip": {*BASE, "reduce", "adaptive"},
    "optimizer": {*BASE, "reduce", "clip", "kernels"},
    "interop": {*BASE, "reduce", "clip"},
    "paddleformers": {*BASE, "interop", "clip", "optimizer", "sharding"},
    "files": {"comm"},
    "sharding": {*BASE, "interop", "files", "reduce"},
    "moe": {*BASE, "reduce", "sharding", "kernels"},
    "models": {*BASE, "interop", "files", "reduce", "sharding", "moe"},
    "checkpoint": {*BASE, "interop", "reduce", "clip", "files", "sharding"},
}
# The classes that users call. They stand above `interop`, and the core of a step below it.
ENTRIES = {
    f"paddle_moe.{name}"
    for name in (
        *("clip", "clip.global_norm", "optimizer", "optimizer.fused", "optimizer.drop_ins"),
        *("optimizer.distributed", "optimizer.muon.optimizer"),
    )
}
STACK_READERS = {
    # The entries of a call,
    "clip.global_norm": {"_clip_call", "_pir_clip"},
    "optimizer.fused": {"step", "_apply_optimize", "_param_groups"},
    "optimizer.distributed": {"__init__", "step", "_param_groups"},
    "interop.group_clips": {"_dygraph_clip"},
    "interop.context": {"clip_context", "optimizer_context"},
    "moe.layer": {"_record"},
    "models.config_checks": {"checked", "rejecting_trainers"},
    # and hooks, which Paddle calls.
    "interop.paddle_optimizers": {"_require_reduced_over_dp"},
    "interop.paddle_reducers": {"_before_pipeline_forward"},
    "moe.kernel_autograd": {"second"},
    "reduce.grad_buffer": {"missing_gradient"},
    "reduce.overlap": {"before_collective", "_end", "_after_failure"},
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
        allowed |= {"interop"} if module in ENTRIES else set()
        assert not part or set(map(part_of, imported_modules(tree))) <= allowed, module
        assert not any(name.endswith("*") for name in imported_names(tree)), module


def test_the_core_and_the_adapters_import_no_entry():
    for module in MODULES.keys() - ENTRIES:
        if part_of(module) in ("clip", "optimizer", "interop"):
            assert imported_modules(MODULES[module]).isdisjoint(ENTRIES), module


def layer_of(module):
    return module if module in ENTRIES else part_of(module)


@pytest.mark.parametrize("unit", [str, layer_of], ids=["modules", "layers"])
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


def stack_readers(tree):
    """The functions that name one which reads the stack, or which makes a context from it."""
    callers = MODULES["paddle_moe._paddle.callers"].body
    names = {each.name for each in callers if isinstance(each, ast.FunctionDef)}
    names |= {"clip_context", "optimizer_context"}
    for function in (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)):
        used = {getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(function)}
        if any(not is_private(name) for name in used & names):
            yield function.name


def test_only_entries_and_hooks_read_the_stack():
    looks = r"_getframe|f_back|currentframe|inspect\.stack|stacklevel=|(?<!_)warnings\.warn\("
    assert modules_with(looks) == {"_paddle.callers"}
    found = {name.removeprefix("paddle_moe."): set(stack_readers(t)) for name, t in MODULES.items()}
    del found["_paddle.callers"]
    assert {name: each for name, each in found.items() if each} == STACK_READERS


def steady_calls(way):
    """How often a steady step enters each function of ours, by its file and name."""
    model, calls = paddle.nn.Linear(4, 4), Counter()
    clip, weights = pm.ClipGradByGlobalNorm(1.0), model.parameters()
    optimizer = pm.optimizer.AdamW(parameters=weights, grad_clip=clip)
    if way == "DistributedOptimizer":
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, pm.Layout())

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(pm.__path__[0]):
            calls[frame.f_code.co_filename, frame.f_code.co_name] += 1

    for profiler in [None] * 5 + [note]:
        optimizer.clear_grad()
        model(paddle.ones([2, 4])).sum().backward()
        step = partial(clip, [(p, p.grad) for p in weights]) if way == "clip" else optimizer.step
        sys.setprofile(profiler)
        step()
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    ("way", "most_calls", "most_files"),
    [("clip", 45, 10), ("AdamW", 100, 18), ("DistributedOptimizer", 170, 28)],
)
def test_a_steady_step_is_short_and_reads_the_stack_once(way, most_calls, most_files):
    calls = steady_calls(way)
    assert sum(calls.values()) <= most_calls and len({file for file, _ in calls}) <= most_files
    assert [count for (_, name), count in calls.items() if name == "_frames"] == [1]


def test_one_plan_matches_parameters_and_three_tables_know_them():
    assert modules_with(r"\btie_name\b") == {"layout.spec", "layout.plan"}
    tables = modules_with(r"(?m)^\w+: (ByParameter|set\[int\])")
    assert tables == {"layout.records", "reduce.grad_hooks"}
    assert sum(len(re.findall(r"ByParameter\(\)", text)) for text in SOURCES.values()) == 2


def test_no_lower_layer_finds_a_higher_one_by_its_attributes():
    assert not modules_with(r'hasattr\(.*"(rule_state|compute|grad_norm)"\)')


def test_the_tests_mirror_the_package():
    assert [each.name for each in (ROOT / "tests").glob("*.py")] == ["conftest.py"]
    parts = {each.parent.name for each in (ROOT / "paddle_moe").glob("[a-z]*/__init__.py")}
    assert parts - {"comm", "paddleformers"} <= {each.name for each in (ROOT / "tests").iterdir()}


def test_nothing_scans_the_heap():
    assert not modules_with(r"\bgc\b|__subclasses__|getweakrefs")


def test_no_parameter_has_its_class_swapped():
    """The mixin does that to the trainer's optimizer and clip."""
    assert modules_with(r"\.__class__(, [\w.]+)? = ") == {"optimizer.drop_ins", "paddleformers"}


def test_only_the_spec_reads_parameter_attributes():
    names = "is_distributed|is_expert|is_stacked|is_gate|is_norm|need_clip|is_firstly_shared|mp_moe"
    assert modules_with(rf'"({names})"|parameter\.({names})\b(?!,| =)') == {"layout.spec"}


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
