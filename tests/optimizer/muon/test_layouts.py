"""Muon on real ranks, against float64 on the published matrices."""

import functools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_moe as pm
from paddle_moe.optimizer.muon import rounds
from paddle_moe.optimizer.muon import step as matrix_step
from support import muon, reference
from support.decoders import FAMILIES
from support.jobs import AUX, STEPS, Job, config_of, new_model
from support.models import state_bits, tiny_gpt2
from support.packing import own_batches, step_of
from support.ranks import counting_collectives, mine, on_every_rank
from support.tensors import backward, bits, parameter, set_gradient, values

two, four, nccl = pytest.mark.ranks(2), pytest.mark.ranks(4), pytest.mark.fake_gpu
SETTINGS = (reference.RATE, reference.DECAY, reference.EPSILON, reference.LIMIT)
# Near a matrix's null space, the iteration multiplies float32's error of a gradient by 700.
TOLERANCE = 1e-3


def job_of(family, layout, wraps=True, by_head=False, seed=1, dtype=None, **options):
    model = new_model(
        family, "granite" in family, layout, seed, **{"dtype": dtype} if dtype else {}
    )
    mode = "split_head" if by_head else "split_qkv"
    return Job(model, layout, wraps, kind="Muon", muon_qkv_update_mode=mode, **options)


@functools.cache
def expected(family, by_head=False):
    config, state = (
        config_of(family, tied := "granite" in family),
        new_model(family, tied).state_dict(),
    )
    columns = functools.partial(muon.published, head_size=by_head and config.head_dim)
    model = reference.Reference(config, state, AUX, muon.Muon(columns, *SETTINGS))
    figures = [model.step(step_of(step)) for step in range(STEPS)]
    end = {"lm_head.weight": model.weights["embed_tokens.weight"]} | model.weights
    return figures, end, {name: values(each) for name, each in state.items()}


def assert_follows(job, figures, family, by_head=False):
    wanted, end, start = expected(family, by_head)
    np.testing.assert_allclose(figures, wanted, rtol=1e-4)
    muon.assert_moved_alike(pm.gather_state_dict(job.model, job.layout), end, start, TOLERANCE)
    assert pm.check_replicas(job.model, job.layout) == []


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    job = job_of(family, pm.Layout())
    assert_follows(job, list(map(job.step, range(STEPS))), family)


def case(*marks, family="granitemoe", wraps=True, by_head=False, **degrees):
    words = [family, "plain" * (not wraps), "heads" * by_head, "NCCL" * (nccl in marks)]
    name = " ".join(filter(None, [*words, *(f"{k}={v}" for k, v in degrees.items())]))
    return pytest.param(family, wraps, by_head, degrees, marks=marks, id=name)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "wraps", "by_head", "degrees"),
    [
        case(four, slow),
        case(four, sharding=4),
        case(four, slow, tp=4),
        case(four, slow, ep=4, sharding=2),
        case(four, slow, pp=4),
        case(four, tp=2, ep=2, sharding=2),
        case(four, slow, pp=2, tp=2),
        case(four, slow, wraps=False, tp=2, ep=2, expert_tp=1),
        case(four, nccl, pp=2, ep=2, sharding=2),
        case(four, slow, nccl, tp=2, sharding=2, by_head=True),
        case(four, slow, nccl, wraps=False, ep=2),
        case(pytest.mark.ranks(3), slow, pp=3),
        case(four, slow, family="ernie4_5_moe", tp=2, sharding=2),
        case(four, slow, family="qwen3_moe", tp=4, by_head=True),
        case(four, slow, family="llama", pp=2, sharding=2),
    ],
)
def test_every_layout(family, wraps, by_head, degrees):
    job = job_of(family, pm.Layout(**degrees), wraps, by_head)
    assert_follows(job, list(map(job.step, range(STEPS))), family, by_head)


@pytest.mark.slow
@four
@pytest.mark.parametrize("degrees", [{"tp": 2, "sharding": 2}, {"pp": 2, "ep": 2}], ids=str)
def test_gpt2(degrees):
    whole, layout = tiny_gpt2(experts=4), pm.Layout(**degrees)
    batches = [own_batches(step_of(step), pm.Layout(tp=4)) for step in range(2)]
    rule, start = muon.Muon(muon.published, *SETTINGS), whole.state_dict()
    start = {name: values(each) for name, each in start.items()}
    weights, job = dict(start), Job(pm.shard_model(whole, layout), layout, kind="Muon")
    for step in range(2):
        twin = tiny_gpt2(experts=4)
        for name, each in twin.named_parameters():
            each.set_value(weights[name].astype("f"))
        outputs = [twin(**batch) for batch in batches[step]]
        tokens = sum(each.tokens.item() for each in outputs)
        sum(each.loss * each.tokens.item() / tokens for each in outputs).backward()
        rule.step(weights, {name: values(each.grad) for name, each in twin.named_parameters()})
        own = own_batches(step_of(step), layout)
        job.model.forward_backward(own, optimizer=job.optimizer, aux_loss_coef=0)
        job.optimizer.step()
        job.optimizer.clear_grad()
    weights["lm_head.weight"] = weights["transformer.wte.weight"]
    muon.assert_moved_alike(pm.gather_state_dict(job.model, layout), weights, start, TOLERANCE)


@four
def test_the_layout_changes_at_each_checkpoint(shared_path):
    """Copies that were not gathered after a load would show in `check_replicas`."""
    figures = []
    for step, degrees in enumerate([{"pp": 2, "ep": 2, "sharding": 2}, {"tp": 2}, {"sharding": 4}]):
        job = job_of("granitemoe", pm.Layout(**degrees), seed=1 + step)
        if step:
            pm.load_checkpoint(shared_path, job.model, job.optimizer)
        figures.append(job.step(step))
        pm.save_checkpoint(shared_path, job.model, job.optimizer)
    assert_follows(job, figures, "granitemoe")


@pytest.mark.slow
@four
@nccl
def test_compact_bfloat16_resumes_bit_for_bit_and_switches(shared_path):
    layout = pm.Layout(ep=2, sharding=4)
    first, second, full = (
        job_of("granitemoe", layout, dtype="bfloat16", seed=seed, compact_state=seed < 3)
        for seed in (1, 2, 3)
    )
    figures = [first.step(0)]
    pm.save_checkpoint(shared_path, first.model, first.optimizer)
    for job in (second, full):
        pm.load_checkpoint(shared_path, job.model, job.optimizer)
    for job in (first, second, full):
        own = figures + list(map(job.step, (1, 2)))
        np.testing.assert_allclose(own, expected("granitemoe")[0], 2**-4)
    assert state_bits(first.model.state_dict()) == state_bits(second.model.state_dict())
    assert pm.check_replicas(second.model, layout) == []


def given(step, shape, of=1):
    return np.random.default_rng([step, *shape]).normal(size=(of, *shape))


@pytest.fixture
def iterated(monkeypatch):
    """The shapes of the stacks that this rank iterates on."""
    seen, real = [], rounds.orthogonalised
    monkeypatch.setattr(rounds, "orthogonalised", lambda x, c: seen.append(x.shape) or real(x, c))
    return seen


@four
@nccl
@pytest.mark.parametrize("sharding", [1, 2, 4])
def test_matrices_across_the_edges_of_slices(sharding, timing, monkeypatch, iterated):
    """Ranks have only flat parts of the large one, and slices of the vector of any shape."""
    monkeypatch.setattr(matrix_step, "ELEMENTS_ON_HOST", 500)
    shapes = [(31, 47), (700,), (3, 5, 9), (1, 7), *[(6, 11)] * 16]
    start = {n: np.full(shape, 0.1) for n, shape in enumerate(shapes)}
    own, weights, rule = (
        {n: parameter(weight=w) for n, w in start.items()},
        dict(start),
        muon.Muon(),
    )
    optimizer = pm.optimizer.Muon(0.02, list(own.values()))
    optimizer = pm.optimizer.DistributedOptimizer(optimizer, pm.Layout(sharding=sharding))
    for step in range(4):
        drawn = {n: given(step * 99 + n, shape, 4) for n, shape in enumerate(shapes)}
        sum(
            (p * paddle.to_tensor(mine(*drawn[n]), "float32")).sum() for n, p in own.items()
        ).backward()
        iterated.clear()
        optimizer.step()
        optimizer.clear_grad()
        rule.step(weights, {n: each.mean(0) for n, each in drawn.items()})
    muon.assert_moved_alike(own, weights, start)
    counts = on_every_rank(sum(shape[0] for shape in iterated))
    assert sum(counts) == 1 + 3 + 1 + 16 and min(counts) == 1 and sorted(counts)[1] >= 5


@four
@nccl
def test_collectives_do_not_grow_with_the_number_of_matrices(iterated):
    def of_a_step(count):
        own = [parameter(weight=np.zeros((4, 6))) for _ in range(count)]
        optimizer = pm.optimizer.Muon(0.02, own)
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, pm.Layout(sharding=2))
        for _ in range(5):
            sum(each.sum() for each in own).backward()
            iterated.clear()
            with counting_collectives() as calls:
                optimizer.step()
            optimizer.clear_grad()
        assert iterated == [[count // 4, 4, 6]]
        return [each for each in calls if each != "all_to_all_single"], calls.count(
            "all_to_all_single"
        )

    (few, _), (many, exchanges) = of_a_step(8), of_a_step(200)
    assert few == many and 1 <= exchanges <= 2


@two
@pytest.mark.parametrize("degrees", [{"ep": 2}, {"sharding": 2}, {"tp": 2}, {}], ids=str)
def test_experts_without_tokens(degrees):
    """From the second step on, both of the last rank's get none. They rest."""

    def layer_of():
        paddle.seed(0)
        layer = pm.MoELayer(4, 64, 4, 1, gated=True, bias=False, renormalize=False)
        layer.router.weight.set_value(5 * np.eye(4, dtype="f"))
        layer.router.weight.stop_gradient = True
        return layer

    layout, whole = pm.Layout(**degrees), layer_of()
    layer, rule = pm.shard_model(layer_of(), layout), muon.Muon(muon.published)
    start = {n: values(p) for n, p in whole.named_parameters() if "experts" in n}
    optimizer = pm.optimizer.DistributedOptimizer(pm.optimizer.Muon(0.02, layer), layout)
    weights = dict(start)
    for step in range(3):
        rows = np.eye(4)[np.arange(24) % (2 if step else 3)] + given(step, (24, 4))[0] / 9
        layer(
            paddle.to_tensor(np.split(rows, layout.dp)[layout.dp_rank], "float32")
        ).sin().mean().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        whole.set_state_dict(whole.state_dict() | {n: w.astype("f") for n, w in weights.items()})
        whole(paddle.to_tensor(rows, "float32")).sin().mean().backward()
        rule.step(weights, {n: values(p.grad) for n, p in whole.named_parameters() if n in start})
        whole.clear_gradients()
    found = pm.gather_state_dict(layer, layout)
    muon.assert_moved_alike({name: found[name] for name in start}, weights, start, TOLERANCE)


@four
@pytest.mark.parametrize(
    "degrees", [{}, {"tp": 4}, {"sharding": 4}, {"tp": 2, "sharding": 2}, {"sharding": 2}], ids=str
)
def test_a_matrix_is_idle_only_if_all_of_its_pieces_are(degrees):
    """After the first step a single element has a gradient, on one replica, and it wanders."""
    layout, shape = pm.Layout(**degrees), (3, 5, 24)

    def cut(array):
        fused = pm.sharding.declare_parts(parameter(weight=array), 2)
        return pm.sharding.split_parameter(fused, layout)

    own, weights = cut(np.zeros(shape)), {"": 0}
    rule = muon.Muon(lambda *_: muon.equal_parts(24, 2))
    optimizer = pm.optimizer.DistributedOptimizer(pm.optimizer.Muon(0.02, [own]), layout)
    single = (np.eye(360)[at].reshape(shape) for at in (0, 359, 95, 180, 131, 250))
    for gradient in (given(0, shape)[0], *single):
        backward(own, values(cut(gradient)) * (layout.dp_rank == layout.dp - 1))
        optimizer.step()
        optimizer.clear_grad()
        rule.step(weights, {"": gradient / layout.dp})
    muon.assert_moved_alike({"": own}, {"": values(cut(weights[""]))}, {"": 0})


@four
def test_a_matrix_that_two_stages_share(iterated):
    layout, layer = pm.Layout(pp=2, sharding=2), paddle.nn.Linear(5, 9, bias_attr=False)
    layer.weight.set_value(np.zeros((5, 9), "f"))
    layer.weight.is_firstly_shared = layout.pp_rank == 0
    optimizer = pm.optimizer.DistributedOptimizer(pm.optimizer.Muon(0.02, layer), layout)
    backward(layer.weight, mine(*(drawn := given(0, (5, 9), 4))))
    optimizer.step()
    muon.Muon().step(weights := {"": 0}, {"": drawn.sum(0) / 2})
    muon.assert_moved_alike({"": layer.weight}, weights, {"": 0})
    assert len(set(on_every_rank(bits(layer.weight)))) == 1 == sum(on_every_rank(len(iterated)))


@two
def test_data_parallel_with_groups_in_another_order(iterated):
    paddle.seed(0)
    model = paddle.nn.Sequential(*(paddle.nn.Linear(6, 6) for _ in range(4)))
    wrapped, rule = paddle.DataParallel(model), muon.Muon()
    weights = dict(start := {name: values(each) for name, each in model.named_parameters()})
    optimizer = pm.optimizer.Muon(0.02, list(model.named_parameters())[:: mine(1, -1)])
    for step in range(3):
        wrapped(paddle.to_tensor(mine(*given(step, (9, 6), 2)), "float32")).sin().sum().backward()
        rule.step(weights, {name: values(each.grad) for name, each in model.named_parameters()})
        optimizer.step()
        optimizer.clear_grad()
    muon.assert_moved_alike(dict(model.named_parameters()), weights, start)
    assert iterated == [[2, 6, 6]] * 3 and pm.check_replicas(model, pm.Layout()) == []


@two
def test_experts_that_only_the_clip_knows():
    dense, expert = (parameter(weight=np.zeros((3, 8))) for _ in "de")
    options = {"is_expert_param_func": lambda p: p is expert, "moe_group": dist.get_group(0)}
    clip = pm.ClipGradByGlobalNorm(np.inf, **options)
    drawn = {"dense": given(0, (3, 8))[0], "expert": mine(*given(1, (3, 8), 2))}
    set_gradient(dense, drawn["dense"]), set_gradient(expert, drawn["expert"])
    pm.optimizer.Muon(0.02, [dense, expert], grad_clip=clip).step()
    muon.Muon().step(weights := dict.fromkeys(drawn, 0), drawn)
    muon.assert_moved_alike({"dense": dense, "expert": expert}, weights, dict.fromkeys(drawn, 0))


@two
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unknown cut", "nothing says which part of the whole it is"),
        ("one gradient", "has a gradient on only some of the ranks"),
        ("other settings", "differ in shape, type, parts or Muon's settings"),
        ("other groups", "Muon takes 1 on one and 2 on the other"),
        ("one bad argument", "momentum is 2.0"),
        ("one bad recipe", "ns_steps is 0"),
    ],
)
def test_without_a_whole_matrix_all_ranks_refuse(fault, message):
    layout, whole = pm.Layout(tp=2), parameter(weight=np.zeros((4, 64)))
    cut, other = pm.sharding.split_parameter(whole, layout), parameter(np.ones((2, 2)))
    if fault == "unknown cut":
        cut = parameter(weight=np.zeros((4, 32)), is_distributed=True)
    if fault != "one gradient" or layout.rank:
        set_gradient(cut, given(layout.rank, (4, 32))[0])
    changes = {"other settings": {"ns_steps": 3}, "other groups": {"use_muon": False}}
    groups = [{"params": [cut]}, {"params": [other], **mine({}, changes.get(fault, {}))}]
    clip = pm.ClipGradByGlobalNorm(1.0, layout=layout)
    optimizer = pm.optimizer.Muon(0.02, groups, grad_clip=clip)
    if fault == "one bad argument" and layout.rank:
        optimizer._param_groups[0]["momentum"] = 2
    if fault == "one bad recipe" and layout.rank:
        optimizer._param_groups[0]["ns_steps"] = 0
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert not values(cut).any() and not values(other).any()
