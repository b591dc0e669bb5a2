import ctypes
import itertools
import subprocess
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.base import core
from paddle.distributed.auto_parallel.static.dist_attribute import DistTensorSpec, TensorDistAttr

from support.tensors import needs_paddle_3

pytestmark = needs_paddle_3
LINE, SQUARE = [0, 1], [[0, 1], [2, 3]]


def spec(mapping, mesh=SQUARE, partial=()):
    placement = TensorDistAttr()
    placement.process_mesh, placement.dims_mapping = dist.ProcessMesh(mesh), list(mapping)
    placement._set_partial_dims(list(partial))
    return DistTensorSpec([8] * len(mapping), placement)


def absent():
    return DistTensorSpec([], TensorDistAttr())


def infer(name, *arguments):
    return core.get_phi_spmd_rule(name).infer_forward(*arguments)


def adam(
    name, param, grad, first=None, second=None, maximum=None, master=None, skip=None, mesh=SQUARE
):
    rate, power = spec([], mesh), spec([-1], mesh)
    first, second = first or param, second or param
    rest = maximum or absent(), power, power, master or absent(), skip or absent()
    return infer(name, param, grad, rate, first, second, *rest)


def shown(placement):
    return placement.dims_mapping, sorted(placement._partial_dims())


def mappings(mesh, rank):
    for mapping in itertools.product(range(-1, np.ndim(mesh)), repeat=rank):
        if is_valid(mapping):
            yield list(mapping)


def is_valid(mapping):
    axes = [axis for axis in mapping if axis != -1]
    return len(axes) == len(set(axes))


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    library, root = tmp_path_factory.mktemp("rules") / "rules.so", Path(paddle.__file__).parent
    flags = [
        "-std=c++17",
        "-w",
        "-shared",
        "-fPIC",
        f"-I{root}/include",
        f"-I{root}/include/third_party",
    ]
    link = [f"-L{root}/base", "-Wl,--no-as-needed", "-l:libpaddle.so", f"-Wl,-rpath,{root}/base"]
    source = Path(__file__).with_name("paddles_rules.cc")
    subprocess.run(["g++", *flags, source, *link, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize("name", ["paddle_moe_adam", "paddle_moe_adamw"])
@pytest.mark.parametrize(
    ("param", "grad", "merged"),
    [
        ([0, -1], [-1, 1], [0, 1]),
        ([-1, -1], [0, -1], [0, -1]),
        ([0, -1], [1, -1], [-1, -1]),
        ([0, -1], [-1, 0], [0, -1]),
        ([-1, 0], [0, -1], [-1, 0]),
        ([], [], []),
    ],
)
def test_adam_ends_with_one_placement(name, param, grad, merged):
    whole = spec([-1] * len(param))
    inputs, outputs = adam(name, spec(param), spec(grad), maximum=whole, master=whole)
    arrays = [inputs[i] for i in (0, 1, 3, 4, 5, 8)] + [outputs[i] for i in (0, 1, 2, 3, 6)]
    assert [shown(each) for each in arrays] == [(merged, [])] * 11


def test_a_partial_gradient_is_reduced_first():
    param, grad = spec([1, -1]), spec([1, -1], partial=[0])
    assert shown(adam("paddle_moe_adamw", param, grad)[0][1]) == ([1, -1], [])
    assert shown(infer("paddle_moe_sgd", param, grad, spec([]), absent(), absent())[0][1]) == (
        [1, -1],
        [],
    )


@pytest.mark.parametrize("flag", [[], [-1], [0]])
def test_in_a_pipeline_the_flag_moves_and_the_rate_and_powers_stay(flag):
    stage, skip = [4, 5], spec(flag, partial=[1])
    inputs, outputs = adam("paddle_moe_adamw", spec([0], stage), spec([0], stage), skip=skip)
    assert (shown(inputs[9]), inputs[9].process_mesh.process_ids) == (([-1] * len(flag), []), stage)
    for kept in (inputs[2], inputs[6], inputs[7], outputs[4], outputs[5]):
        assert kept.process_mesh.process_ids == [0, 1, 2, 3]


def test_mismatched_ranks_are_an_error():
    with pytest.raises(ValueError, match="moment2 has rank 1 .* the parameter has rank 2"):
        adam("paddle_moe_adamw", spec([0, -1]), spec([0, -1]), second=spec([0]))
    with pytest.raises(ValueError, match="The skip flag has rank 2"):
        adam("paddle_moe_adamw", spec([0]), spec([0]), skip=spec([-1, -1]))


def test_the_norm_counts_replicas_once():
    (inputs,), (output,) = infer(
        "paddle_moe_squared_l2_norm", [spec([0, 1]), spec([1]), spec([-1])], False
    )
    assert list(map(shown, inputs)) == [([0, 1], []), ([1], [0]), ([-1], [0, 1])]
    assert shown(output) == ([], [0, 1])


def test_the_norm_reduces_a_partial_input():
    (inputs,), (output,) = infer(
        "paddle_moe_squared_l2_norm", [spec([0, 1]), spec([1], partial=[0])], True
    )
    assert list(map(shown, inputs)) == [([-1, 1], []), ([1], [])]
    assert shown(output) == ([-1], [1])


def test_scale_moves_nothing_and_the_fused_clip_gathers():
    tensors = [spec([0, -1]), spec([-1], partial=[1])]
    (inputs, factor), outputs = infer("paddle_moe_scale", tensors, spec([], partial=[0]))
    assert list(map(shown, inputs)) == list(map(shown, outputs)) == [([0, -1], []), ([-1], [1])]
    assert shown(factor) == ([], [])
    _, outputs = infer("paddle_moe_clip_by_global_norm", tensors)
    assert list(map(shown, outputs)) == [([-1, -1], []), ([-1], []), ([], [])]


def agree_or_drop(*given):
    return [
        next(iter(axes)) if len(axes := set(column) - {-1}) == 1 else -1
        for column in zip(*given, strict=True)
    ]


@pytest.mark.parametrize(("mesh", "rank"), [(LINE, 1), (LINE, 2), (SQUARE, 1), (SQUARE, 2)])
def test_against_paddles_rules(oracles, mesh, rank):
    def merged(name, given):
        param, grad, state = (spec(each, mesh) for each in given)
        rate, flag = spec([], mesh), spec([-1], mesh)
        try:
            if name.endswith("sgd"):
                return infer(name, param, grad, rate, state, flag)[0][0].dims_mapping
            return adam(name, param, grad, state, state, state, param, flag, mesh)[0][
                0
            ].dims_mapping
        except NotImplementedError:
            return None

    for given in itertools.product(mappings(mesh, rank), repeat=3):
        ours = merged("paddle_moe_adamw", given)
        assert is_valid(ours) and merged("paddle_moe_sgd", given) == ours
        assert ours == agree_or_drop(*given) or not is_valid(agree_or_drop(*given))
        # The deliberate differences, which spmd.h lists.
        disputed = any(len(set(column) - {-1}) > 1 for column in zip(*given, strict=True))
        if not disputed and is_valid(agree_or_drop(*given)):
            assert merged("oracle_adamw", given) == ours
            if given[2] == given[0]:  # Paddle's SGD does not look at the master weight
                assert merged("oracle_sgd", given) == ours
    for mapping in mappings(mesh, rank):
        ours = infer("paddle_moe_squared_l2_norm", [spec(mapping, mesh)], True)[1][0]
        assert shown(ours) == shown(infer("oracle_squared_l2_norm", spec(mapping, mesh))[1][0])


def test_the_verdict_is_of_the_whole_total():
    [total], [verdict] = infer("paddle_moe_clip_verdict", spec([], partial=[0]))
    assert (shown(total), shown(verdict)) == (([], []), ([-1], []))
