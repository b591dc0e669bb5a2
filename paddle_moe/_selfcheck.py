"""Runs every kernel in every dtype, and compares with the portable CPU loops.

It uses none of Paddle's kernels, so a failure is ours. A new kernel gets a check here.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import device_of, to_numpy
from paddle_moe.kernels import launch

# How far two devices may differ: a unit in the last place, or the order of a sum.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-11}
_SIZES = (1, 1029, 70_001)  # a lone element, a ragged end, and several chunks


class _Inputs:
    """Makes the same test tensors on any device."""

    def __init__(self, dtype: str, place: Any) -> None:
        self.dtype, self.wide = dtype, "float64" if dtype == "float64" else "float32"
        self._place, self._random = place, np.random.default_rng(0)

    def tensor(self, values: Any, dtype: str = "") -> Tensor:
        if (dtype or self.dtype) != "bfloat16":
            return paddle.to_tensor(np.asarray(values, dtype or self.dtype), place=self._place)
        bits = np.asarray(values, "float32").view(np.uint32) >> 16
        return paddle.to_tensor(bits.astype(np.uint16), place=self._place)

    def random(self, size: int | tuple[int, ...], dtype: str = "") -> Tensor:
        return self.tensor(self._random.uniform(1, 2, size), dtype)


_Results = list[Tensor | list[float]]


def _norm_and_scale(inputs: _Inputs) -> _Results:
    tensors = [inputs.random(size) for size in _SIZES]
    squares = ops.squared_l2_norm(tensors, per_tensor=True)
    ops.scale_(tensors, inputs.tensor([-0.3], "float64"))
    return [squares, *tensors]


def _role(index: int, _: int, slots: tuple[int, ...] = (-1, 0, 0, 0)) -> tuple[Any, ...]:
    return index % 2, index, True, index - 1.0, slots


def _clip(inputs: _Inputs) -> _Results:
    results: _Results = []
    for order, last in itertools.product((ops.Order.L2, ops.Order.L1, ops.Order.MAX), (3, np.inf)):
        tensors = [*map(inputs.random, _SIZES), inputs.tensor([last])]
        table, pairs = ops.GradientTable(), list(enumerate(tensors))
        table.load([pairs], ops.Source.PAIRS, _role, None, 7, -1)
        totals = table.measure(order, True, 2, None, False, -1, False)
        rows = table.replica_checksum(totals, order, 5, 0.5)
        limit = {ops.Order.L2: 100.0, ops.Order.L1: 30_000.0, ops.Order.MAX: 1.0}[order]
        verdict = table.decide(totals, 2, limit, order, True, True, [])
        results += [totals, rows, ops.Download(verdict).values(), *tensors]
    return results


def _exact_and_adaptive(inputs: _Inputs) -> _Results:
    """The last tensor is a stack of three. Each rule has a history that makes it act or judge."""
    tensors, table = [*map(inputs.random, _SIZES)], ops.GradientTable()
    slots = [(0, 0, 0, 0), (1, 0, 0, 0), (2, 30_000, 0, 2)]
    pairs = list(enumerate(tensors))
    table.load([pairs], ops.Source.PAIRS, lambda i, _: _role(i, 0, slots[i]), None, 5, -1)
    totals = table.measure(ops.Order.L2, True, 2, None, inputs.dtype != "float64", 5, True)
    rules = [
        (kind, options, inputs.tensor(state, "float64"))
        for kind, options, state in [
            (ops.RuleKind.SKIP_SPIKES, (2, 6, 0), [2, 300, 400]),
            (ops.RuleKind.ADA_GC, (1.04, 0.9, 0), [0, 9, 0, 100, 400, 50]),
            (ops.RuleKind.Z_CLIP, (0.9, 2.5, 1), [1, 100, 25]),
        ]
    ]
    decision = table.decide(totals, 2, 1000.0, ops.Order.L2, True, True, rules)
    return [totals, decision, *tensors, *(state for _, _, state in rules)]


def _update(inputs: _Inputs) -> _Results:
    results: _Results = []
    for rule in (ops.UpdateRule.SGD, ops.UpdateRule.ADAM, ops.UpdateRule.AMSGRAD):
        items = []
        for size in _SIZES:
            weight, gradient = inputs.random(size), inputs.random(size)
            arrays = [inputs.random(size, inputs.wide) for _ in range(4)]
            state = (*arrays, *(inputs.tensor([beta], inputs.wide) for beta in (0.9, 0.99)))
            options = (state, None, 1.0, 0.01, 0.01, True, True, size == _SIZES[1], 0, 0, -1)
            items.append((weight, weight, gradient, options, (0.1, 0.9, 0.99, 1e-3)))
            results += [weight, *state]
        updater = ops.Updater(rule)
        updater.load_items(items)
        for skip in (0.0, 1.0):
            updater.run((0.1, inputs.tensor([1, 0.5, skip, 0, 0], "float64"), None, None))
    return results


def _compact_update(inputs: _Inputs) -> _Results:
    results: _Results = []
    updater, items = ops.Updater(ops.UpdateRule.ADAM), []
    for size in _SIZES if inputs.dtype == "bfloat16" else ():
        weight, gradient, first, second = (inputs.random(size) for _ in range(4))
        remainder = inputs.tensor(np.arange(size) % 999, "int16")
        powers = (inputs.tensor([beta], "float32") for beta in (0.9, 0.99))
        state = (remainder, first, second, None, *powers)
        options = (state, None, 1.0, 0, 0, True, True, True, 0, 0, -1)
        items.append((weight, weight, gradient, options, (0.1, 0.9, 0.99, 1e-3)))
        results += [weight, remainder, first, second]
    updater.load_items(items)
    updater.run((0.1, None, None, None))
    return results


def _muon_passes(inputs: _Inputs) -> _Results:
    """On two of a weight's columns: 40 that the GPU takes in packs, and 31 that it cannot."""
    rows, results = 900, []
    for begin, width in ((0, 40), (41, 31)):
        weight, gradient = (inputs.random((rows, 72)) for _ in range(2))
        master, momentum = (inputs.random((rows, 72), inputs.wide) for _ in range(2))
        state = (master, momentum, None, None, inputs.tensor([0.5], inputs.wide), None)
        options = (state, None, 1.0, 0, 0, True, True, False, 0, 0, 0)
        updater, settings = ops.Updater(ops.UpdateRule.ADAM), [(0.1, 0.9, 1, 0.2)] * 2
        ask = lambda *_, options=options: options  # noqa: E731
        updater.load([[(weight, gradient)]], ops.Source.PAIRS, ask, settings, list)
        size, step = rows * width, (0.1, inputs.tensor([1, 0.5, 0, 0, 0], "float64"), None, None)
        lines, line = (begin, width, 72), (0, size, size)
        wide, narrow = inputs.random(size, inputs.wide), inputs.random(size)
        ops.Pieces([(0, 0, size, *lines, *line)], []).advance(updater, wide, step)
        ops.Pieces([(0, 0, size, *line, *line)], []).normalise(wide, narrow)
        ops.Pieces([(0, 0, size, *line, *lines)], [30.0]).move(updater, narrow, step)
        updater.run(step)
        results += [weight, master, momentum, state[4], wide, narrow]
    return results


def _transfer(inputs: _Inputs) -> _Results:
    tensors = [inputs.random(size) for size in _SIZES]
    spans = [(slot, 0, size, sum(_SIZES[:slot])) for slot, size in enumerate(_SIZES)]
    route = ops.Route(ops.ParameterList(tensors), ops.Part.WEIGHT, spans)
    flat, total = (inputs.random(sum(_SIZES), inputs.wide) for _ in range(2))
    route.pack(flat)
    ops.copy_scale_add(flat, total, 2, adds=True)
    route.unpack(total, 0.3, b"")
    return [flat, total, ops.zeros([1029], "int16", device_of(flat)), *tensors]


def _fingerprint(inputs: _Inputs) -> _Results:
    """Bit by bit, so that no tolerance hides a difference."""
    found = [int(ops.Fingerprint(inputs.random(size))) for size in (*_SIZES, 140_000)]
    return [[float(each >> bit & 1) for bit in range(32)] for each in found]


def _swiglu(_: _Inputs) -> _Results:
    """The experts' loops are for float32 on the CPU. 37 values end in a part of a vector."""
    return [ops.swiglu_row(np.linspace(-4, 5, 2 * 37).tolist(), 0.3)]


# With the CUDA kernels that each launches.
CHECKS: dict[Callable[[_Inputs], _Results], tuple[str, ...]] = {
    _norm_and_scale: ("measure_chunks", "total_ranges", "scale_chunks"),
    _clip: ("measure_chunks", "total_ranges", "replica_checksum_rows", "decide_and_scale"),
    _exact_and_adaptive: (
        *("measure_chunks_exactly", "round_subtotals", "total_slots_of_rows"),
        *("decide_once", "scale_as_decided"),
    ),
    _update: ("update_chunks", "finish_rows"),
    _compact_update: ("update_chunks", "finish_rows"),
    _muon_passes: ("update_chunks", "measure_chunks", "total_ranges", "finish_rows"),
    _transfer: ("copy_scale_add_chunks",),
    _fingerprint: ("fingerprint_parts",),
    _swiglu: (),
}


def failures(place: Any) -> list[str]:
    """Such as 'clip in float16'."""
    found = [] if _matches_numpy(place) else ["the norm, against NumPy"]
    for check, (dtype, tolerance) in itertools.product(CHECKS, _TOLERANCES.items()):
        path = ops.get_vector_path()
        try:
            ops.set_vector_path("portable")
            expected = check(_Inputs(dtype, paddle.CPUPlace()))
        finally:
            ops.set_vector_path(path)
        pairs = zip(check(_Inputs(dtype, place)), expected, strict=True)
        if not all(np.allclose(_values(a), _values(b), tolerance, 0) for a, b in pairs):
            found.append(f"{check.__name__.strip('_').replace('_', ' ')} in {dtype}")
    return found


def triton_failures() -> list[str]:
    """The same for Triton's kernels, on the current device, where `launch.obstacle` finds none."""
    from paddle_moe.kernels import experts, symmetric

    # Every activation, and every mix of a gate and a bias.
    kinds = zip(experts.ACTIVATIONS, (True, True, False, False), (False, True) * 2, strict=True)
    dtypes = ["float16"] if launch.is_interpreting() else ["float16", "bfloat16"]
    failures = [
        f"{kind[0]} experts in {dtype}"
        for kind, dtype in itertools.product(kinds, dtypes)
        if not launch.agree(experts.comparison(dtype, *kind), experts.TOLERANCES[dtype])
    ]
    is_right = launch.agree(symmetric.comparison(symmetric.SMALL), symmetric.TOLERANCE)
    return failures + ([] if is_right else ["Muon's symmetric products"])


def _matches_numpy(place: Any) -> bool:
    tensors = [_Inputs(dtype, place).random(_SIZES[-1]) for dtype in _TOLERANCES]
    expected = sum(np.sum(_values(each) ** 2) for each in tensors)
    return bool(abs(_values(ops.squared_l2_norm(tensors)) / expected - 1) < 1e-6)


def _values(result: Tensor | list[float]) -> NDArray[np.float64]:
    array = np.asarray(result) if isinstance(result, list) else to_numpy(result)
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)
