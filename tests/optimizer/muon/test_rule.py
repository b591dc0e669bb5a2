"""Muon in one process, on given gradients."""

import copy

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_moe as pm
from paddle_moe.optimizer.muon import rounds
from paddle_moe.optimizer.muon import step as matrix_step
from paddle_moe.sharding import declare_parts
from support import muon
from support.compact import master_of
from support.runs import casting
from support.tensors import backward, bits, parameter, set_gradient, sparse_parameter, values

SHAPES = {"wide": (9, 40), "tall": (37, 6), "square": (12, 12), "stack": (3, 5, 11), "bias": (7,)}


class Pair:
    """Ours and the reference, on the same weights."""

    def __init__(self, shapes=SHAPES, dtype="float32", reference=None, seed=0):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        draw = self.random.normal
        self.own = {n: parameter(None, dtype, weight=draw(0, 0.1, s)) for n, s in shapes.items()}
        self.start = {name: values(each) for name, each in self.own.items()}
        self.weights, self.reference = dict(self.start), reference or muon.Muon()

    def using(self, groups=None, **options):
        self.optimizer = pm.optimizer.Muon(0.02, groups or list(self.own.values()), **options)
        return self

    def step(self, count=3, scale=1.0, without=()):
        for _ in range(count):
            for name in (name for name in self.own if name not in without):
                drawn = np.random.default_rng([len(name), self.random.integers(99)])
                set_gradient(
                    self.own[name], drawn.normal(0, scale, self.own[name].shape), self.dtype
                )
            given = {n: values(p.grad) for n, p in self.own.items() if n not in without}
            self.reference.step(self.weights, given)
            self.optimizer.step()
            self.optimizer.clear_grad(set_to_zero=False)
        return self

    def check(self, tolerance=1e-4):
        found = self.own
        if self.dtype in ("float16", "bfloat16"):
            found = {n: master_of(self.optimizer, p).astype(float) for n, p in self.own.items()}
        muon.assert_moved_alike(found, self.weights, self.start, tolerance)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_type_follows_float64(kernels, dtype):
    pair = Pair(dtype=dtype, reference=muon.Muon(limit=1.0))
    pair.using(grad_clip=pm.ClipGradByGlobalNorm(1.0), ns_matmul_dtype="float32")
    pair.step().check(1e-10 if dtype == "float64" else 1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"nesterov": False, "momentum": 0.6}, {"nesterov": False, "momentum": 0.6}),
        ({"momentum": 0, "weight_decay": 0.5}, {"momentum": 0, "decay": 0.5}),
        ({"ns_coeff_type": "simple"}, {"coefficients": muon.SIMPLE}),
        ({"ns_coeff_type": "polar_express"}, {"coefficients": muon.POLAR_EXPRESS}),
        ({"ns_steps": 3}, {"coefficients": muon.QUINTIC[:3]}),
        ({"ns_steps": 9}, {"coefficients": muon.QUINTIC + muon.QUINTIC[-1:] * 4}),
        (
            {"ns_coeffs": [(2, -1.5, 0.5), (1.5, -0.5, 0)], "ns_steps": 2},
            {"coefficients": [(2, -1.5, 0.5), (1.5, -0.5, 0)]},
        ),
        ({"muon_version": 1}, {"scale": lambda i, o: 0.2 * max(1, o / i) ** 0.5}),
        ({"muon_version": 2, "muon_extra_scale_factor": 1}, {"scale": lambda i, o: (o / i) ** 0.5}),
        ({"adam_epsilon": 0.5}, {"epsilon": 0.5}),
        ({"epsilon": 0.5, "beta1": 0.9, "beta2": 0.95}, {"epsilon": 0.5}),
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize("in_a_group", [False, True])
def test_each_argument(options, expected, in_a_group):
    pair = Pair(reference=muon.Muon(**expected))
    groups = [{"params": list(pair.own.values()), **options}]
    (pair.using(groups) if in_a_group else pair.using(**options)).step().check()


def test_a_group_that_takes_adamw_and_settings_that_change():
    pair = Pair(reference=muon.Muon(lambda n, _: None if n in ("wide", "bias") else muon.WHOLE))
    wide, *rest = pair.own.values()
    pair.using([{"params": [wide], "use_muon": False}, {"params": rest}]).step()
    pair.optimizer._param_groups[1].update(momentum=0.5, ns_coeff_type="simple")
    pair.optimizer.set_lr(0.1)
    vars(pair.reference).update(momentum=0.5, coefficients=muon.SIMPLE, rate=0.1)
    pair.step().check()
    pair.optimizer._param_groups[0]["use_muon"] = True
    with pytest.raises(ValueError, match="use_muon or muon_exclude_patterns has changed"):
        pair.step(1)


@given(
    rows=st.integers(1, 20),
    shares=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    groups=st.integers(1, 3),
    head=st.integers(1, 19),
    by_head=st.booleans(),
)
def test_declared_parts_are_taken_apart(rows, shares, groups, head, by_head):
    owners = np.tile(np.repeat(np.arange(len(shares)), np.multiply(shares, head)), groups)
    owners = np.arange(len(owners)) // head if by_head else owners
    columns = [np.flatnonzero(owners == each) for each in set(owners)]
    pair = Pair({"fused": (2, rows, len(owners))}, reference=muon.Muon(lambda *_: columns))
    declare_parts(pair.own["fused"], shares, groups=groups, head_size=head)
    pair.using(muon_qkv_update_mode="split_head" if by_head else "split_qkv").step(2).check(3e-4)


@pytest.mark.parametrize("scale", [1e-12, 1e-30, 1e30])
def test_no_gradient_is_too_small_or_too_large(kernels, scale):
    shapes = {name: shape for name, shape in SHAPES.items() if name != "bias"}
    Pair(shapes).using().step(scale=scale).check()


def test_a_gradient_of_zeros_only_decays_and_a_missing_one_does_nothing():
    pair = Pair().using().step(1, scale=0.0)
    np.testing.assert_allclose(values(pair.own["wide"]), pair.start["wide"] * (1 - 2e-4), 1e-6)
    pair = Pair({name: (4, 9) for name in "abcde"}).using()
    pair.step(without="bd").step(without="a").step(without="abcde").step().check()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_an_idle_expert_rests_while_its_momentum_decays(kernels, dtype):
    """The others have one tiny element each, of which one lies past the kernels' first chunk."""
    stack = parameter(np.ones((3, 8, 9000)), dtype)
    optimizer = pm.optimizer.Muon(1.0, [stack], weight_decay=0.0, momentum=0.5, ns_steps=1)
    optimizer.step()
    before, gradient = values(stack), np.full(stack.shape, -0.0)
    gradient[0, 0, 0] = gradient[2, -1, -1] = 2**-24 if dtype == "float16" else 1e-37
    set_gradient(stack, gradient, dtype)
    optimizer.step()
    assert (values(stack) != before).any((1, 2)).tolist() == [True, False, True]
    assert (values(optimizer.rule_state.of(stack)["moment1"])[1] == 0.25).all()


def test_what_a_buffer_held_before_never_reaches_a_matmul(monkeypatch):
    def finite(stack, coefficients, real=rounds.orthogonalised):
        assert np.isfinite(values(stack)).all()
        return real(stack, coefficients)

    monkeypatch.setattr(
        rounds, "uninitialised", lambda n, dtype, _: paddle.full([n], np.nan, dtype)
    )
    monkeypatch.setattr(rounds, "orthogonalised", finite)
    pair = Pair({name: (4, 9) for name in "abc"}).using(grad_clip=pm.ClipGradByGlobalNorm(np.inf))
    pair.step(1).step(1, without="b").step(1, scale=0.0)
    set_gradient(pair.own["a"], np.full((4, 9), np.inf))
    with pytest.warns(RuntimeWarning, match="step skipped"):
        pair.optimizer.step()
    pair.check()


def test_the_clip_acts_before_the_iteration():
    """So a spike is an ordinary gradient in the momentum, and the update keeps its size."""
    pair = Pair(reference=muon.Muon(limit=0.01)).using(grad_clip=pm.ClipGradByGlobalNorm(0.01))
    pair.step(1, scale=1e4).step(2).check()


def test_under_paddles_clip_and_adagc():
    Pair(reference=muon.Muon(limit=0.1)).using(
        grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1)
    ).step().check()
    runs = []
    for is_inside in (True, False):
        random = np.random.default_rng(0)
        stack = parameter(weight=np.zeros((3, 4, 6)), is_stacked=True)
        clip = pm.ClipGradByGlobalNorm(1e9, adaptive=[pm.adaptive.AdaGC(warmup_steps=1)])
        optimizer = pm.optimizer.Muon(0.1, [stack], grad_clip=clip if is_inside else None)
        for spike in (1, 1, 50):
            set_gradient(stack, random.normal(size=stack.shape) * [[[1]], [[spike]], [[1]]])
            is_inside or clip([(stack, stack.grad)])
            optimizer.step()
        runs.append(values(optimizer.rule_state.of(stack)["moment1"]))
    np.testing.assert_allclose(*runs, atol=1e-7)
    assert np.abs(runs[0][1]).max() < 1


def test_the_momentum_advances_once_for_all_micro_batches():
    pair = Pair().using()
    wrapped = pm.optimizer.DistributedOptimizer(pair.optimizer, pm.Layout())
    for _ in range(3):
        drawn = {n: pair.random.normal(size=(4, *p.shape)) for n, p in pair.own.items()}
        for name, parts in drawn.items():
            for part in parts:
                backward(pair.own[name], part)
        wrapped.step()
        wrapped.clear_grad()
        pair.reference.step(pair.weights, {name: each.sum(0) for name, each in drawn.items()})
    pair.check()


def test_a_weight_that_is_listed_twice_is_stepped_once():
    pair = Pair()
    pair.using([*pair.own.values(), pair.own["wide"]]).step().check()


def test_any_size_of_round_and_any_number_of_threads(monkeypatch, threads):
    shapes = {f"w{'x' * n}": [(3, 190, 200), (40, 7), (6, 9, 30)][n % 3] for n in range(6)}
    for count, elements in ((1, 1), (3, 80_000)):
        threads(count)
        monkeypatch.setattr(matrix_step, "ELEMENTS_ON_HOST", elements)
        Pair(shapes).using().step(2).check()


@pytest.mark.parametrize("kind", ["simple", "quintic", "polar_express"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05)])
def test_gradients_of_nearly_low_rank_do_not_blow_up(random, kind, dtype, tolerance):
    """The singular values fall as far as the type's digits reach."""
    left, _, right = np.linalg.svd(random.normal(size=(64, 256)), full_matrices=False)
    gradient = left * (0.8 if dtype == "float32" else 0.95) ** np.arange(64) @ right
    weight = parameter(gradient)
    options = {"ns_coeff_type": kind, "ns_matmul_dtype": dtype, "muon_extra_scale_factor": 1 / 16}
    pm.optimizer.Muon(1.0, [weight], **options).step()
    expected = muon.orthogonalised(gradient, getattr(muon, kind.upper()))
    assert np.linalg.norm(values(weight) + expected) < tolerance * np.linalg.norm(expected)
    assert np.linalg.norm(values(weight), 2) < 1.3


def test_compact_state(kernels):
    pair = Pair(dtype="bfloat16").using(compact_state=True, ns_matmul_dtype="float32")
    pair.step(30).check(0.01)
    full = Pair(dtype="bfloat16").using().step(1)
    for each, size in ((pair, 4), (full, 8)):
        own = each.optimizer.rule_state.of(wide := each.own["wide"]).values()
        assert sum(t.size * t.element_size() for t in own if t.size > 1) == size * wide.size


def test_a_compact_momentum_keeps_decaying():
    """Rounded to nearest, a decay by 0.999 would leave it where it is."""
    weight = parameter(np.random.default_rng(0).uniform(1, 2, (8, 16)), "bfloat16")
    optimizer = pm.optimizer.Muon(0.0, [weight], momentum=0.999, compact_state=True, ns_steps=1)
    optimizer.step()
    first = values(moment := optimizer.rule_state.of(weight)["moment1"])
    optimizer.clear_grad()
    for _ in range(500):
        optimizer.step()
    assert np.mean(values(moment) / first) == pytest.approx(0.999**500, rel=0.03)


@pytest.mark.parametrize("compact_state", [False, True])
def test_the_weight_leads(compact_state):
    pair = Pair(dtype="bfloat16").using(compact_state=compact_state).step(1)
    pair.own["wide"].set_value(paddle.ones([9, 40], "bfloat16"))
    assert np.abs(values(pair.step(1).own["wide"]) - 1).max() < 0.05


def test_a_skipped_step_changes_nothing():
    pair = Pair().using(grad_clip=pm.ClipGradByGlobalNorm(np.inf)).step()
    before = [bits(e) for e in (*pair.own.values(), *pair.optimizer.state_dict().values())]
    for each in pair.own.values():
        set_gradient(each, np.full(each.shape, np.inf if each.ndim == 1 else 1))
    with pytest.warns(RuntimeWarning, match="step skipped"):
        pair.optimizer.step()
    assert before == [bits(e) for e in (*pair.own.values(), *pair.optimizer.state_dict().values())]
    pair.step().check()


@pytest.mark.fake_gpu
@pytest.mark.parametrize("compact_state", [False, True])
def test_a_scaler(compact_state):
    pair = Pair(dtype="float16").using(compact_state=compact_state)
    with casting("O2", "float16"):
        scaler = paddle.amp.GradScaler(init_loss_scaling=64, decr_every_n_nan_or_inf=1)
    optimizer = pm.optimizer.DistributedOptimizer(pair.optimizer, pm.Layout())
    for size in (1, 1e5, 1, 1):
        drawn = {n: pair.random.integers(-9, 9, p.shape) * size / 8 for n, p in pair.own.items()}
        terms = (
            p.astype("float32") * paddle.to_tensor(drawn[n], "float32") for n, p in pair.own.items()
        )
        scaler.scale(sum(each.sum() for each in terms)).backward()
        with pytest.warns(RuntimeWarning, match="skipped") if size > 1 else casting(None, None):
            scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        size > 1 or pair.reference.step(pair.weights, drawn)
    pair.check(0.01 if compact_state else 1e-4)
    assert scaler.state_dict()["scale"] == 32


@pytest.mark.parametrize("compact_state", [False, True])
def test_a_state_dict_and_a_deep_copy_go_on_as_the_run(compact_state):
    whole, pair = (Pair(dtype="bfloat16").using(compact_state=compact_state).step() for _ in "ab")
    saved = pair.optimizer.state_dict()
    pair.using(compact_state=compact_state).optimizer.set_state_dict(saved)
    pair.step(1)
    pair.own, pair.optimizer = copy.deepcopy((pair.own, pair.optimizer))
    pair.step(1), whole.step(2)
    assert list(map(bits, pair.own.values())) == list(map(bits, whole.own.values()))


def test_the_state_of_another_rule_is_refused(tmp_path):
    layer = paddle.nn.Linear(3, 4)
    adam, ours = pm.optimizer.AdamW(parameters=layer.parameters()), pm.optimizer.Muon(0.1, layer)
    excluding = pm.optimizer.Muon(0.1, layer, muon_exclude_patterns=["weight"])
    layer(paddle.ones([3])).sum().backward()
    adam.step(), ours.step()
    with pytest.raises(ValueError, match="which takes Muon"):
        ours.set_state_dict(adam.state_dict())
    with pytest.raises(ValueError, match="has no beta2_pow_acc for 'weight'"):
        adam.set_state_dict(ours.state_dict())
    pm.save_checkpoint(tmp_path, layer, ours)
    with pytest.raises(ValueError, match="has the optimizer {'type': 'Muon'"):
        pm.load_checkpoint(tmp_path, layer, adam)
    with pytest.raises(ValueError, match="has the state .* for 'weight', but this Muon keeps"):
        pm.load_checkpoint(tmp_path, layer, excluding)
    with pytest.warns(UserWarning, match="momentum of optimizer of .* was 0.95 and is now 0.5"):
        pm.load_checkpoint(tmp_path, layer, pm.optimizer.Muon(0.1, layer, momentum=0.5))


def test_thawed_and_added_weights_join_in():
    pair = Pair()
    wide, tall, *rest = pair.own.values()
    wide.stop_gradient = True
    pair.using([{"params": [wide, *rest]}]).step(without=["wide", "tall"])
    wide.stop_gradient = False
    pair.optimizer._add_param_group({"params": [tall, parameter(weight=np.ones((2, 2)))]})
    pair.step().check()


@pytest.mark.parametrize("way", ["step", "minimize", "apply_gradients"])
def test_beside_a_sparse_embedding_and_with_a_strided_gradient(way):
    table, weight = sparse_parameter([0, 2], [3.0, 4.0]), parameter(weight=np.zeros((2, 5)))
    gradient = np.arange(10.0).reshape(5, 2)
    (loss := (weight.T * paddle.to_tensor(gradient, "float32")).sum()).backward()
    optimizer = pm.optimizer.Muon(0.02, [table, weight], grad_clip=pm.ClipGradByGlobalNorm(1.0))
    arguments = {
        "minimize": [loss],
        "apply_gradients": [[(p, p._grad_ivar()) for p in (table, weight)]],
    }
    getattr(optimizer, way)(*arguments.get(way, []))
    muon.Muon().step(expected := {"": 0}, {"": gradient.T})
    np.testing.assert_allclose(values(weight), expected[""], atol=1e-6)
    np.testing.assert_allclose(values(table), [[-0.02], [0], [-0.02]], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"momentum": 1}, ValueError, "momentum is 1.0"),
        ({"ns_steps": 0}, ValueError, "ns_steps is 0"),
        ({"ns_steps": 10**9}, ValueError, "100 or less"),
        ({"ns_coeff_type": "aol"}, ValueError, "Use one of 'simple'"),
        ({"ns_coeff_type": "custom"}, ValueError, r"ns_coeffs must be a list of \(a, b, c\)"),
        ({"ns_coeffs": [(1, 2)]}, ValueError, "ns_coeffs must be"),
        ({"ns_matmul_dtype": "int8"}, ValueError, "ns_matmul_dtype is 'int8'"),
        ({"muon_version": 4}, ValueError, "muon_version is 4"),
        ({"muon_extra_scale_factor": np.nan}, ValueError, "must be finite"),
        ({"muon_qkv_update_mode": "fused"}, ValueError, "Use one of 'split_qkv'"),
        ({"muon_exclude_patterns": "bias"}, TypeError, "must be a list of strings"),
        ({"beta1": 0.5, "adam_beta1": 0.6}, ValueError, "one setting, but differ"),
        ({"moment": 0.5}, TypeError, "unexpected keyword argument 'moment'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        Pair().using(**options)


def test_what_it_cannot_step_is_refused_and_nothing_changes():
    pair = Pair().using(muon_qkv_update_mode="split_head")
    with pytest.raises(ValueError, match="no weight says how large a head is"):
        pair.step(1)
    pair.own["tall"].regularizer = paddle.regularizer.L2Decay(0.1)
    with pytest.raises(NotImplementedError, match="Muon cannot step .* a regularizer"):
        pair.using().step(1)
    assert all((values(each) == pair.start[name]).all() for name, each in pair.own.items())
    paddle.enable_static()
    try:
        with pytest.raises(NotImplementedError, match="eager mode only"):
            pm.optimizer.Muon()
    finally:
        paddle.disable_static()
