"""The adaptive rules against NumPy, and ZClip against its authors' package."""

import copy
import math
import pickle

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_moe as pm
from paddle_moe._paddle.tensors import rows_as_dense
from paddle_moe.adaptive import AdaGC, SkipSpikes, ZClip
from support.ranks import counting_collectives, init_fleet, mine, on_every_rank
from support.spiky import Job, expected_run, whole_gradients
from support.tensors import (
    backward,
    needs_paddle_3,
    pairs,
    parameter,
    sparse_parameter,
    tensor,
    values,
)

Z, EACH, SKIP = ZClip(0.9, 2.0, 6), AdaGC(1.1, 0.9, 10), SkipSpikes(9, 3.0)
RULES = {"z": [Z], "each": [EACH], "skip": [SKIP], "all": [SKIP, EACH, Z], "back": [Z, EACH, SKIP]}
FROM_THE_START = AdaGC(1.0, 0.5, warmup_steps=0)
two, four = pytest.mark.ranks(2), pytest.mark.ranks(4)


def assert_follows(job, factors, rules, steps, **options):
    expected, weights = expected_run(job.shapes, rules, steps, **options)
    assert factors == pytest.approx(expected, rel=1e-5)
    for name, each in job.weights().items():
        np.testing.assert_allclose(each, weights[name], 1e-5, 1e-4, err_msg=name)
    assert job.clip.skipped_steps == expected.count(0)


@pytest.mark.parametrize("way", ["fused", "stock", "wrapped"])
@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
@pytest.mark.paddle_kernels
def test_one_process_follows_numpy(device, rules, way):
    job = Job(pm.Layout(), rules, way, clip_norm=35.0)
    assert_follows(job, job.run(range(60)), rules, range(60), clip_norm=35.0)


@pytest.mark.parametrize("options", [{"norm_type": 1}, {"norm_type": math.inf}, {"exact": True}])
def test_other_norms(options):
    job = Job(pm.Layout(), RULES["back"], **options)
    assert_follows(job, job.run(range(40)), RULES["back"], range(40), order=job.clip.norm_type)


@four
@pytest.mark.parametrize(
    ("degrees", "way", "rules"),
    [
        *(({"tp": 2, "ep": 2}, "fused", name) for name in ("z", "each", "skip")),
        ({"tp": 2, "ep": 2}, "stock", "all"),
        ({"ep": 2, "sharding": 4}, "wrapped", "all"),
        ({"tp": 2, "sharding": 2}, "wrapped", "each"),
    ],
    ids=str,
)
def test_layouts_follow_numpy(degrees, way, rules):
    job = Job(pm.Layout(**degrees), RULES[rules], way, clip_norm=35.0)
    assert_follows(job, job.run(range(28)), RULES[rules], range(28), clip_norm=35.0)


@pytest.mark.transformers
@pytest.mark.parametrize("degrees", [{}, pytest.param({"tp": 2, "ep": 2}, marks=four)], ids=str)
def test_zclip_follows_its_authors(degrees):
    import torch
    import zclip

    job, theirs = Job(pm.Layout(**degrees), ZClip()), zclip.ZClip(max_grad_norm=None)
    model, factors = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64), []
    for step in range(200):
        norm = np.linalg.norm(
            [np.linalg.norm(g) for g in whole_gradients(job.shapes, step).values()]
        )
        model.weight.grad = torch.full([1, 1], norm, dtype=torch.float64)
        theirs.step(model)
        factors.append(model.weight.grad.item() / norm)
    assert job.run(range(200)) == pytest.approx(factors, rel=1e-5) and min(factors) < 0.1
    state = job.clip.state_dict()["adaptive"]["ZClip"]
    assert (state["mean"], state["variance"]) == pytest.approx((theirs.mean, theirs.var), rel=1e-4)


@four
def test_a_resume_on_other_layouts_in_the_warm_up_changes_nothing(shared_path):
    layouts = [({"tp": 2, "ep": 2}, "fused"), ({"ep": 4, "sharding": 2}, "wrapped"), ({}, "stock")]
    factors = []
    for (degrees, way), steps in zip(layouts, [range(4), range(4, 14), range(14, 28)], strict=True):
        job = Job(pm.Layout(**degrees), RULES["all"], way)
        if factors:
            pm.load_checkpoint(shared_path, job.model, job.optimizer)
            pm.save_checkpoint(shared_path / "again", job.model, job.optimizer)  # before any step
            pm.load_checkpoint(shared_path / "again", job.model, job.optimizer)
        factors += job.run(steps)
        pm.save_checkpoint(shared_path, job.model, job.optimizer)
    assert_follows(job, factors, RULES["all"], range(28))


def test_a_resume_with_other_rules_warns_and_keeps_what_fits(tmp_path):
    first, second = Job(pm.Layout(), [Z, EACH]), Job(pm.Layout(), [Z, SKIP])
    first.run(range(3))
    pm.save_checkpoint(tmp_path, first.model, first.optimizer)
    with pytest.warns(UserWarning, match="no state for the clip's SkipSpikes; the clip had AdaGC"):
        pm.load_checkpoint(tmp_path, second.model, second.optimizer)
    assert second.clip.state_dict()["adaptive"]["ZClip"]["steps"] == 3


@pytest.mark.parametrize("carry", ["state_dict", "pickle", "deepcopy"])
@pytest.mark.parametrize("stop", [4, 21])
def test_the_state_goes_on(carry, stop):
    whole, job = (Job(pm.Layout(), RULES["all"]) for _ in range(2))
    expected = whole.run(range(40))
    job.run(range(stop))
    if carry == "deepcopy":
        job = copy.deepcopy(job)
    else:
        old = pickle.loads(pickle.dumps(job.clip.state_dict()))
        if carry == "pickle":
            plain = pm.ClipGradByGlobalNorm(1.0, adaptive=RULES["all"])
            plain.set_state_dict(old)
            old = pickle.loads(pickle.dumps(plain)).state_dict()
        job = Job(pm.Layout(), RULES["all"])  # whose parameters Paddle gives other names
        job.clip.set_state_dict(old)
    assert job.run(range(stop, 40)) == pytest.approx(expected[stop:], rel=1e-12)


def clipped(clip, weights, *gradients):
    given = [(weight, tensor(each)) for weight, each in zip(weights, gradients, strict=True)]
    return [gradient.tolist() for _, gradient in clip(given)]


@pytest.mark.parametrize("nonfinite", ["skip", "raise", "propagate"])
@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
def test_a_spike_is_skipped_counted_and_warned_of(nonfinite, optimizers):
    clip = pm.ClipGradByGlobalNorm(99.0, nonfinite=nonfinite, adaptive=SkipSpikes(6, 2))
    optimizer = optimizers.SGD(1.0, [weight := parameter([0])], grad_clip=clip)
    optimizer._set_auxiliary_var("found_inf", False)

    def step(gradient):
        optimizer.clear_grad()
        backward(weight, [gradient])
        optimizer.step()

    for gradient in (1, 2, 3):
        step(gradient)
    assert (clip.last_limit, clip.last_factor) == (99, 1)
    with pytest.warns(RuntimeWarning, match=r"norm of 4.5 .* threshold of 4: step skipped \(1 so"):
        step(4.5)
    assert (weight.item(), clip.last_norm, clip.last_factor, clip.last_limit) == (-6, 4.5, 0, 4)
    assert not optimizer._get_auxiliary_var("found_inf")  # or a GradScaler would lower its scale


def test_equal_norms_are_no_spikes():
    clip, weights = pm.ClipGradByGlobalNorm(9.0, adaptive=SkipSpikes(7, 0.1)), [parameter([0])]
    assert all(clipped(clip, weights, [0.1]) for _ in range(20))


@pytest.mark.parametrize("nonfinite", ["skip", "propagate", "overflow"])
@pytest.mark.filterwarnings("ignore:.*not finite")
def test_a_non_finite_step_leaves_the_state(nonfinite):
    job = Job(pm.Layout(), RULES["all"], nonfinite=nonfinite.replace("overflow", "skip"))
    job.run(range(12))
    before = job.clip.state_dict()["adaptive"]
    job.backward(12)
    if nonfinite == "overflow":
        job.optimizer._set_auxiliary_var("found_inf", True)
    else:
        backward(job.model.dense, np.full(90, np.nan))
    job.optimizer.step()
    assert job.clip.state_dict()["adaptive"] == before


@pytest.mark.parametrize("copies", [False, True])
def test_a_history_stays_with_its_parameter_when_others_are_frozen(tmp_path, copies):
    def made():
        model = paddle.nn.ParameterList([parameter(weight=[0]) for _ in range(2)])
        clip = pm.ClipGradByGlobalNorm(math.inf, adaptive=FROM_THE_START)
        return model, pm.optimizer.SGD(1.0, model.parameters(), grad_clip=clip)

    def step(model, optimizer, trained, gradient):
        model[0].stop_gradient, model[1].stop_gradient = trained != 0, trained != 1
        backward(model[trained], [gradient])
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)

    step(*(first := made()), 0, 0.5)
    pm.save_checkpoint(tmp_path, *copy.deepcopy(first) if copies else first)
    pm.load_checkpoint(tmp_path, *(second := made()))
    for trained in (1, 0):
        step(*second, trained, 8)
    assert [each.item() for each in second[0]] == [-1, -8]


def test_two_optimizers_that_take_turns_are_refused():
    clip = pm.ClipGradByGlobalNorm(1.0, adaptive=Z)
    first, second = (pm.optimizer.SGD(1.0, [parameter([1])], grad_clip=clip) for _ in range(2))
    for each in (first, second, second):
        each.step()
    with pytest.raises(ValueError, match="a clip of its own"):
        first.step()


def test_a_limit_that_is_set_on_a_group_reaches_the_clip():
    job = Job(pm.Layout(), None)
    job.optimizer._param_groups[1]["grad_clip"].clip_norm = 0.5
    assert job.clip.clip_norm == 0.5


def test_last_factor_without_a_rule():
    clip = pm.ClipGradByGlobalNorm(2.5)
    assert clip.last_factor is clip.last_limit is None
    clipped(clip, [parameter([0, 0])], [3, 4])
    assert (clip.last_factor, clip.last_limit) == (0.5, 2.5)


@pytest.mark.paddle_kernels
def test_odd_gradients(kernels):
    """A strided stack, a sparse one, one that is not clipped, and one that comes late."""
    stack, free = parameter(np.zeros((2, 2)), is_stacked=True), parameter([0], need_clip=False)
    late, clip = parameter([0]), pm.ClipGradByGlobalNorm(math.inf, adaptive=FROM_THE_START)
    for size in (1, 10):
        sparse = sparse_parameter([0, 0, 1], [size, 2 * size, 4 * size])
        sparse.name = "sparse"
        given = [(stack, tensor([[3, 3 * size], [4, 4 * size]]).t()), (free, tensor([size]))]
        given += [*pairs([sparse]), *[(late, tensor([size]))] * (size > 1)]
        stacked, unclipped, rows, *rest = (gradient for _, gradient in clip(given))
    assert values(stacked) == pytest.approx(np.array([[3, 4], [3, 4]]))
    assert (unclipped.item(), rest[0].item()) == (10, 10)
    assert rows_as_dense(rows, sparse).flatten().tolist() == pytest.approx([3, 4, 0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.paddle_kernels
def test_adamw_takes_each_experts_factor(kernels, dtype, random):
    """Its experts end in the middle of a chunk, and of a vector."""
    first, sizes = random.normal(size=(3, 20_001)), np.array([[1], [8], [0.5]])

    def trained(gradients, **options):
        weight = parameter(None, dtype, weight=0 * first, is_stacked=True)
        clip = pm.ClipGradByGlobalNorm(math.inf, **options)
        options = {"parameters": [weight], "epsilon": 1.0, "multi_precision": True}
        optimizer = pm.optimizer.AdamW(1.0, grad_clip=clip, **options)
        for weight.main_grad in map(tensor, gradients):
            optimizer.step()
        return values(optimizer.state_dict().get("master_weights", {}).get(weight.name, weight))

    expected = trained([first, first * np.minimum(sizes, 1)])
    np.testing.assert_allclose(
        trained([first, first * sizes], adaptive=FROM_THE_START), expected, 1e-5
    )


@two
def test_a_steady_step_is_one_all_reduce_and_new_tensors_join():
    layout = pm.Layout(tp=2)
    clip = pm.ClipGradByGlobalNorm(math.inf, layout=layout, adaptive=FROM_THE_START)
    weights = [parameter([0], is_distributed=True, name=mine("a", "b"))]  # matched by order
    clipped(clip, weights, mine([3], [4]))
    weights.append(parameter([0], name="new"))
    assert clipped(clip, weights, mine([0], [10]), [2]) == [mine([0], [5]), [2]]
    with counting_collectives() as calls:
        assert clipped(clip, weights, [0], [4]) == [[0], [2]]
    assert calls == ["all_reduce"]


@two
@pytest.mark.parametrize("at", [0, 1])
def test_a_rank_that_refuses_leaves_none_waiting(at):
    layout, weights = pm.Layout(tp=2), [parameter([0], is_distributed=True)]
    clip = pm.ClipGradByGlobalNorm(9.0, layout=layout, adaptive=FROM_THE_START, exact=True)
    for _ in range(at):
        clipped(clip, weights, [0])
    with pytest.raises((TypeError, RuntimeError), match="int32|rank raised"):
        clip([(weights[0], tensor([1], mine("float32", "int32")))])
    clipped(clip, weights, mine([3], [4]))
    assert clipped(clip, weights, mine([6], [8])) == [mine([3], [4])]


@two
def test_ranks_must_have_the_same_rules():
    clip = pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout(tp=2), adaptive=ZClip(mine(0.9, 0.8)))
    with pytest.raises(ValueError, match="adaptive=.*alpha=0.9.* on rank 0"):
        clipped(clip, [parameter([0])], [1])


@two
def test_stages_have_tensors_of_their_own_but_share_tied_ones():
    clip = pm.ClipGradByGlobalNorm(math.inf, layout=pm.Layout(pp=2), adaptive=FROM_THE_START)
    tied = parameter([0], is_firstly_shared=mine(True, False), name=mine("embedding", "head"))
    weights = [parameter([0], name="own"), tied, parameter([0], need_clip="pp_non_distributed")]
    clipped(clip, weights, [1], [2], [3])
    assert clipped(clip, weights, mine([0.5], [8]), [8], [6]) == [mine([0.5], [1]), [2], [3]]


@two
@pytest.mark.parametrize("kind", ["moe_group", "layout", "mp_moe"])
def test_experts_that_are_not_stacked_are_tensors_of_their_own(kind):
    layout = pm.Layout(tp=2) if kind == "mp_moe" else pm.Layout(ep=2)
    where = {"moe_group": layout.ep_group} if kind == "moe_group" else {"layout": layout}
    clip = pm.ClipGradByGlobalNorm(math.inf, adaptive=FROM_THE_START, **where)
    weights = [parameter([0], **{"mp_moe" if kind == "mp_moe" else "is_expert": True})]
    clipped(clip, weights, [1])
    assert clipped(clip, weights, mine([0.5], [8])) == [mine([0.5], [1])]


@pytest.mark.ranks(4, "fleet")
@pytest.mark.parametrize("split_param", [False, True])
def test_fleets_zero(split_param):
    init_fleet(dp_degree=2, sharding_degree=2, split_param=split_param)
    stack, plain = parameter(weight=np.zeros((3, 70)), is_stacked=True), parameter(weight=[0] * 9)
    clip = pm.ClipGradByGlobalNorm(math.inf, adaptive=FROM_THE_START)
    optimizer = fleet.distributed_optimizer(pm.optimizer.SGD(1.0, [stack, plain], grad_clip=clip))
    for sizes in ([1, 1, 1, 1], [0.5, 4, 2, 8]):
        (stack.sum() + plain.sum()).backward()
        pm.ops.copy_scale_add(tensor(np.repeat(sizes[:3], 70)), stack.grad)  # in fleet's own buffer
        pm.ops.copy_scale_add(tensor([sizes[3]] * 9), plain.grad)
        optimizer.step()
    assert values(stack) == pytest.approx(np.ones((3, 70)) * [[-1.5], [-2], [-2]])
    assert values(plain) == pytest.approx([-2] * 9)


@needs_paddle_3
@pytest.mark.ranks(2, "mesh")
def test_dist_tensors():
    mesh = dist.ProcessMesh([0, 1], dim_names=["mp"])
    weight = dist.shard_tensor(parameter(weight=[0, 0]), mesh, [dist.Shard(0)])
    clip = pm.ClipGradByGlobalNorm(math.inf, adaptive=FROM_THE_START, exact=True)
    optimizer = pm.optimizer.SGD(1.0, [weight], grad_clip=clip)
    for gradient in ([3, 4], [0, 10]):
        backward(weight, gradient)
        optimizer.step()
        optimizer.clear_grad()
    assert on_every_rank(weight._local_value().item()) == [-3, -9]
    with pytest.raises(NotImplementedError, match="not exact for DistTensors"):
        pm.ops.squared_l2_norm([weight], exact=True)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ZClip(alpha=1.5), ValueError, "alpha is 1.5. It must be from 0 to 1"),
        (lambda: ZClip(z_thresh=0), ValueError, "z_thresh is 0"),
        (lambda: ZClip(warmup_steps=0), ValueError, "warmup_steps is 0"),
        (lambda: AdaGC(ratio=math.nan), ValueError, "ratio is nan"),
        (lambda: AdaGC(beta=-1), ValueError, "beta is -1"),
        (lambda: AdaGC(warmup_steps=1.5), TypeError, "warmup_steps must be an integer"),
        (lambda: SkipSpikes(window=-4), ValueError, "window is -4"),
        (lambda: SkipSpikes(window=10**12), ValueError, "100000 or less"),
        (lambda: SkipSpikes(sigmas=None), TypeError, "sigmas must be a number"),
        (lambda: ZClip, TypeError, r"as in adaptive=ZClip\(\)"),
        (lambda: "zclip", TypeError, "adaptive has 'zclip'"),
        (lambda: [Z, ZClip()], ValueError, "two rules of one kind"),
    ],
)
def test_bad_options(make, error, message):
    with pytest.raises(error, match=message):
        pm.ClipGradByGlobalNorm(1.0, adaptive=make())


def test_bad_states():
    clip, weights = pm.ClipGradByGlobalNorm(9.0, adaptive=Z), [parameter([0], name="w")]
    clipped(clip, weights, [2])
    good, other = clip.state_dict(), pm.ClipGradByGlobalNorm(9.0, adaptive=EACH)
    negative = {"ZClip": {"steps": 1, "mean": 1.0, "variance": -1.0}}
    for state, message in [
        (other.state_dict(), r"has \['AdaGC'\], where this clip needs \['ZClip'\]"),
        ({"skipped_steps": 5, "adaptive": {"ZClip": {"steps": 1}}}, "The state of ZClip has"),
        ({"skipped_steps": 5, "adaptive": negative}, "must be finite, and 0 or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            clip.set_state_dict(state)
    assert clip.state_dict() == good
    with pytest.raises(ValueError, match=r"has \['ZClip'\], where this clip needs \[\]"):
        pm.ClipGradByGlobalNorm(1.0).set_state_dict(good)
    with pytest.warns(UserWarning, match="start anew"):
        clip.set_state_dict({"skipped_steps": 0})

    def with_history(**history):
        other.set_state_dict(good | {"adaptive": {"AdaGC": {"steps": 1, "history": history}}})
        clipped(other, weights, [2])

    with pytest.raises(ValueError, match="has 2 expert.* for 'w'"):
        with_history(w=[1, 1])
    with pytest.raises(ValueError, match="state is of other parameters"):
        with_history(x=[1], y=[1])
