"""Experts in a LayerList: their names, their reduction, and misuse."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_moe as pm
from paddle_moe.reduce import buckets
from paddle_moe.sharding import declare_experts
from support.ranks import forget_fleet, init_fleet, mine, with_own_experts_on_nccl
from support.tensors import pairs, values

TWO_RANKS = pytest.mark.ranks(2)


class Expert(nn.Layer):
    """Everything in it has the value of its number, plus 1."""

    def __init__(self, number):
        super().__init__()
        self.linear, self.drop = nn.Linear(2, 2, bias_attr=False), nn.Dropout(number / 100)
        self.linear.weight.set_value(np.full((2, 2), number + 1, "f"))
        self.register_buffer("seen", paddle.to_tensor([number + 1]))
        self.checkpoint_settings = {"number": number}


class Model(nn.Layer):
    def __init__(self, layout, full_length=False, count=4):
        super().__init__()
        paddle.seed(0)
        self.layout, self.router = layout, nn.Linear(2, 2, bias_attr=False)
        self.numbers = np.split(np.arange(count), layout.ep)[layout.ep_rank].tolist()
        every = [Expert(n) if n in self.numbers else None for n in range(count)]
        own = nn.LayerList(every if full_length else filter(None, every))
        self.experts, self.head = declare_experts(own, layout), nn.Linear(2, 2, bias_attr=False)

    def forward(self, busy=range(4)):
        """Each rank's loss gives a gradient of 1 to the dense weights, and n + 1 to expert n."""
        loss = self.router.weight.sum() + self.head.weight.sum()
        for number, expert in zip(self.numbers, filter(None, self.experts), strict=True):
            if number in busy:  # whose tokens come from all ranks of ep
                loss += sum(p.sum() for p in expert.parameters()) * (number + 1) * self.layout.ep
        return loss


NAMES = [f"experts.{n}.linear.weight" for n in range(4)]
NORM = np.sqrt(4 * (2 + 1 + 4 + 9 + 16))
BOTH_FORMS = pytest.mark.parametrize("full_length", [False, True])


def first_values(model):
    state = pm.gather_state_dict(model, model.layout)
    return {name: values(each).flat[0] for name, each in state.items() if "experts" in name}


def test_one_process_keeps_its_names():
    model = Model(layout := pm.Layout())
    assert list(pm.gather_state_dict(model, layout)) == list(model.state_dict())
    assert [first_values(model)[name] for name in NAMES] == [1, 2, 3, 4]


@TWO_RANKS
@BOTH_FORMS
def test_experts_are_known_by_their_global_numbers(full_length, monkeypatch):
    monkeypatch.setattr("paddle_moe.sharding.gather._MESSAGE_BYTES", 48)
    model = Model(layout := pm.Layout(ep=2), full_length)
    assert ("experts.0.linear.weight" in model.state_dict()) == (not full_length or not layout.rank)
    whole = Model(pm.Layout())
    assert list(pm.gather_state_dict(model, layout)) == list(whole.state_dict())
    assert first_values(model) == first_values(whole) == first_values(copy.deepcopy(model))
    model().backward()
    pm.sync_gradients(model, layout)
    for given in (model, model.named_parameters()):
        norms = pm.gradient_norms(given, layout)
        assert norms == {"router.weight": 2, **dict(zip(NAMES, [2, 4, 6, 8], strict=True))} | {
            "head.weight": 2
        }
    clip = pm.ClipGradByGlobalNorm(np.inf)
    clip(pairs(model.parameters()))
    assert clip.last_norm == pytest.approx(NORM) and clip.norms["expert"] == pytest.approx(120**0.5)
    groups = {each["name"]: each["params"] for each in pm.create_param_groups(model, 0.1)}
    assert [len(groups[name]) for name in ("default", "gate", "expert")] == [1, 1, 2]
    assert NAMES[2 * layout.rank] in pm.describe(model, layout)


@TWO_RANKS
@BOTH_FORMS
def test_a_checkpoint_has_buffers_and_settings_under_those_numbers(full_length, shared_path):
    model = Model(pm.Layout(ep=2), full_length)
    for expert in filter(None, model.experts):
        expert.seen = expert.seen * 10  # a new tensor
    pm.save_checkpoint(shared_path / "two", model)
    whole = Model(pm.Layout())
    pm.load_checkpoint(shared_path / "two", whole)
    assert [each.seen.item() for each in whole.experts] == [10, 20, 30, 40]
    pm.save_checkpoint(shared_path / "one", whole)
    pm.load_checkpoint(shared_path / "one", again := Model(pm.Layout(ep=2), not full_length))
    assert first_values(again) == first_values(whole)
    with pytest.raises(ValueError, match=r"of another model.*experts\.4"):
        pm.load_checkpoint(shared_path / "two", Model(pm.Layout(ep=2), count=6))


@TWO_RANKS
def test_an_adapter_that_is_added_later_is_its_experts():
    model = Model(layout := pm.Layout(ep=2))
    for expert in model.experts:
        expert.linear.weight.stop_gradient = True
        expert.shift = expert.create_parameter([4], is_bias=True)  # the same on all ranks
    trained = [each for each in model.parameters() if not each.stop_gradient]
    optimizer = pm.optimizer.DistributedOptimizer(pm.optimizer.SGD(1.0, trained), layout)
    model().backward()
    optimizer.step()
    found = first_values(model)
    assert [found[f"experts.{n}.shift"] for n in range(4)] == [-1, -2, -3, -4]


@TWO_RANKS
@pytest.mark.parametrize("ep", [1, 2])
def test_under_data_parallel(ep):
    model = Model(layout := pm.Layout(ep=ep))
    wrapped, clip = paddle.DataParallel(model), pm.ClipGradByGlobalNorm(np.inf)
    optimizer = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip)
    wrapped().backward()
    if ep > 1:
        with pytest.raises(RuntimeError, match="has not been through sync_gradients"):
            optimizer.step()
        pm.sync_gradients(model, layout)
    optimizer.step()
    assert clip.last_norm == pytest.approx(NORM)
    assert [first_values(model)[name] for name in NAMES] == [0] * 4


@TWO_RANKS
def test_replicas_take_the_first_ones_values():
    experts = declare_experts(nn.LayerList([Expert(mine(0, 5))]), pm.Layout())
    assert values(experts[0].linear.weight).tolist() == [[1, 1], [1, 1]]


@TWO_RANKS
def test_paddles_own_clip_is_refused():
    model = Model(layout := pm.Layout(ep=2))
    clip = nn.ClipGradByGlobalNorm(1.0)
    model().backward()
    pm.sync_gradients(model, layout)
    with pytest.raises(TypeError, match="only this rank's part"):
        paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip).step()


def sharded_first():
    experts = nn.LayerList([nn.Sequential(nn.Linear(2, 2))])
    pm.shard_model(nn.LayerList([experts, pm.MoELayer(2, 2, 2)]), pm.Layout(ep=2))
    return experts


def wrapped_first():
    pm.Layout()
    experts = nn.LayerList([Expert(0)])
    vars(experts)["wrapper"] = paddle.DataParallel(experts)
    return experts


def listed(*numbers):
    return nn.LayerList([None if each is None else Expert(each) for each in numbers])


MISUSE = {
    "has 2 expert.s. in this list, and rank 1 has 1": lambda: mine(listed(0, 1), listed(2)),
    "has no experts": lambda: mine(listed(0), listed()),
    r"experts \[(0, 2|1, 3)\] of 4, but with ep=2 this rank holds": lambda: mine(
        listed(0, None, 2, None), listed(None, 1, None, 3)
    ),
    "ep=2 does not divide": lambda: mine(listed(0, 1, None), listed(None, None, 2)),
    "is in several experts": lambda: nn.LayerList([Expert(0)] * mine(1, 2)),
    "is a stack of experts": lambda: nn.LayerList([pm.MoELayer(2, 2, 2)]),
    "is declared already": lambda: declare_experts(listed(0), pm.Layout()),
    "before shard_model": sharded_first,
    "inside a DataParallel": wrapped_first,
}


@TWO_RANKS
@pytest.mark.parametrize("message", MISUSE)
def test_misuse_raises_on_all_ranks(message):
    experts = MISUSE[message]()
    before = [dict(vars(each)) for each in experts.parameters()]
    with pytest.raises(ValueError, match=message):
        declare_experts(experts, pm.Layout(ep=2))
    assert [vars(each) for each in experts.parameters()] == before


@TWO_RANKS
def test_more_misuse():
    with pytest.raises(TypeError, match=r"a paddle\.nn\.LayerList"):
        declare_experts(mine(listed(0), [Expert(1)]), pm.Layout(ep=2))
    with pytest.raises(ValueError, match="other names, types or shapes"):
        declare_experts(nn.LayerList([nn.Linear(2, mine(2, 3))]), pm.Layout())
    model = Model(layout := pm.Layout(ep=2))
    with pytest.raises(ValueError, match="Give it the model's layout"):
        pm.gather_state_dict(model, pm.Layout())
    with pytest.raises(ValueError, match="Give it the model's layout"):
        pm.shard_model(nn.LayerList([model, pm.MoELayer(2, 2, 2)]), pm.Layout())
    model.alias = model.experts[0].linear
    with pytest.raises(ValueError, match="'alias.weight' is a declared expert's"):
        pm.gather_state_dict(model, layout)
    model.experts.append(Expert(9))
    with pytest.raises(ValueError, match="added to a list"):
        pm.sync_gradients(model.parameters(), layout)


@with_own_experts_on_nccl
@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
@pytest.mark.parametrize("degrees", [{"ep": 2}, {"ep": 2, "sharding": 4}, {"ep": 4}], ids=str)
def test_idle_experts_are_stepped_as_in_one_process(kind, degrees, monkeypatch):
    monkeypatch.setattr(buckets, "ELEMENTS", 4)

    def run(layout, wrap):
        model, clip = Model(layout), pm.ClipGradByGlobalNorm(1.0, adaptive=pm.adaptive.AdaGC())
        optimizer = getattr(pm.optimizer, kind)(0.1, parameters=model.parameters(), grad_clip=clip)
        optimizer = wrap(optimizer, layout)
        for busy in ([0], [0, 3], [1], [], [2, 3], [0]):
            model(busy).backward()
            pm.sync_gradients(model, layout) if wrap is unwrapped else None
            optimizer.step()
            optimizer.clear_grad()
            yield clip.last_norm
        yield from first_values(model).values()

    def unwrapped(optimizer, _):
        return optimizer

    expected = list(run(pm.Layout(), unwrapped))
    found = list(run(pm.Layout(**degrees), pm.optimizer.DistributedOptimizer))
    assert found == pytest.approx(expected, rel=1e-5)


@with_own_experts_on_nccl
def test_no_bucket_starts_among_the_users_collectives(monkeypatch):
    monkeypatch.setattr(buckets, "ELEMENTS", 4)
    model, started, start = Model(layout := pm.Layout(ep=2)), [], buckets.FlatBucket.start
    monkeypatch.setattr(buckets.FlatBucket, "start", lambda b: started.append(b) or start(b))
    optimizer = pm.optimizer.DistributedOptimizer(pm.optimizer.SGD(1.0, model.parameters()), layout)
    for _ in range(3):
        started.clear()
        model(range(layout.expert_dp_rank, 4)).backward()
        assert not started
        optimizer.step()
        optimizer.clear_grad()
    assert first_values(model)[NAMES[0]] == 1 - 3 * 0.5


@with_own_experts_on_nccl
def test_each_pipeline_stage_declares_its_own_lists(shared_path):
    def stage(layout):
        count = 1 + layout.pp_rank
        return nn.LayerDict({f"{layout.pp_rank}_{n}": Model(layout) for n in range(count)})

    pm.save_checkpoint(shared_path, stage(pm.Layout(pp=2, ep=2)))
    other = stage(pm.Layout(pp=2))
    for each in other.parameters():
        each.set_value(paddle.zeros_like(each))
    pm.load_checkpoint(shared_path, other)
    for model in other.values():
        assert [values(each.linear.weight)[0, 0] for each in model.experts] == [1, 2, 3, 4]


FLEET_EP = {"sharding_degree": 4, "ep_degree": 2, "moe_sharding_degree": 2, "split_param": True}
FLEET_EP["order"] = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]


@with_own_experts_on_nccl
@pytest.mark.parametrize("degrees", [{"dp_degree": 4}, FLEET_EP], ids=["dp", "ep_degree"])
def test_under_fleet(degrees, shared_path, request):
    request.addfinalizer(forget_fleet)
    layout = init_fleet(**degrees)
    model = Model(layout := layout if layout.ep > 1 else pm.Layout(ep=2))
    wrapped, clip = fleet.distributed_model(model), pm.ClipGradByGlobalNorm(np.inf, layout=layout)
    assert [first_values(model)[name] for name in NAMES] == [1, 2, 3, 4]
    optimizer = pm.optimizer.SGD(0.25, model.parameters(), grad_clip=clip)
    optimizer = fleet.distributed_optimizer(optimizer)
    for _ in range(2):
        wrapped().backward()
        pm.sync_gradients(model, layout)
        optimizer.step()
        optimizer.clear_grad()
        assert clip.last_norm == pytest.approx(NORM)
    pm.save_checkpoint(shared_path, wrapped, optimizer)
    forget_fleet()
    pm.load_checkpoint(shared_path, other := Model(pm.Layout(ep=4)))
    assert [first_values(other)[name] for name in NAMES] == [0.5, 1, 1.5, 2]


class Summed(paddle.autograd.PyLayer):
    """All-reduces either the tensor or its gradient."""

    @staticmethod
    def forward(context, x, in_forward):
        context.in_forward, x = in_forward, x.clone()
        if in_forward:
            paddle.distributed.all_reduce(x)
        return x

    @staticmethod
    def backward(context, gradient):
        return Summed.forward(context, gradient, not context.in_forward)


@TWO_RANKS
def test_ranks_that_share_a_batch_and_all_reduce_their_experts_outputs():
    def norm(layout):
        paddle.seed(0)
        first, router, *every = (nn.Linear(4, 4) for _ in range(6))
        numbers = np.split(np.arange(4), layout.ep)[layout.ep_rank].tolist()
        experts = declare_experts(nn.LayerList([every[n] for n in numbers]), layout)
        summed = Summed.apply if layout.ep > 1 else lambda x, _: x
        for each in router.parameters():
            each.sequence_parallel = True
        x = summed(first(paddle.randn([6, 4])), False)
        gates = nn.functional.softmax(router(x))
        own = sum(each(x) * gates[:, n : n + 1] for n, each in zip(numbers, experts, strict=True))
        summed(own, True).square().mean().backward()
        clip, model = pm.ClipGradByGlobalNorm(1.0), nn.LayerList([first, router, experts])
        sgd = pm.optimizer.SGD(0.1, model.parameters(), grad_clip=clip)
        pm.optimizer.DistributedOptimizer(sgd, layout).step()
        return clip.last_norm

    assert norm(pm.Layout(tp=2, ep=2, expert_tp=1)) == pytest.approx(norm(pm.Layout()), rel=1e-6)


def with_ties(layout):
    model, shared = Model(layout), nn.Dropout(0.5)
    for expert in model.experts:
        expert.again, expert.tied, expert.shared = expert.linear, nn.Layer(), shared
        expert.tied.weight = expert.tied.alias = expert.linear.weight
    return model


@TWO_RANKS
def test_every_name_of_a_tied_weight_or_a_shared_layer_is_global(shared_path):
    spread, whole = with_ties(pm.Layout(ep=2)), with_ties(pm.Layout())
    expected = {name: values(each).flat[0] for name, each in whole.experts.state_dict().items()}
    assert first_values(spread) == {f"experts.{name}": each for name, each in expected.items()}
    for saved, loaded in ((spread, whole), (whole, spread)):
        pm.save_checkpoint(shared_path, saved)
        loaded.experts[1].linear.weight.set_value(np.zeros((2, 2), "f"))
        pm.load_checkpoint(shared_path, loaded)
        assert first_values(loaded) == first_values(saved)


@TWO_RANKS
def test_a_list_whose_entries_have_names_of_their_own():
    experts = nn.LayerList()
    experts.add_sublayer("only", Expert(mine(0, 1)))
    state = pm.gather_state_dict(declare_experts(experts, layout := pm.Layout(ep=2)), layout)
    assert [state[f"{n}.seen"].item() for n in range(2)] == [1, 2]


@TWO_RANKS
def test_an_experts_weight_outside_its_list_is_refused(shared_path):
    model = Model(pm.Layout(ep=2))
    with pytest.raises(ValueError, match="that name does not say whose"):
        pm.save_checkpoint(shared_path, model.experts[0])
    model.alias = model.experts[0].linear
    with pytest.raises(ValueError, match="'alias.weight' is a declared expert's"):
        pm.save_checkpoint(shared_path, model)
    model.head.weight = model.experts[0].linear.weight
    with pytest.raises(ValueError, match="'head.weight' is tied to a weight of a declared expert"):
        pm.create_param_groups(model, 0.1)


@with_own_experts_on_nccl
@pytest.mark.parametrize("set_to_zero", [True, False])
@pytest.mark.parametrize("saves_first", [True, False])
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "Paddle's"])
def test_idle_experts_go_on_after_a_resume(kind, saves_first, set_to_zero, shared_path):
    if kind == "Paddle's" and saves_first and not set_to_zero:
        pytest.skip("Paddle's optimizers do not show how they will clear")

    def start(**degrees):
        model = Model(pm.Layout(**degrees))
        if kind == "Paddle's":
            return model, paddle.optimizer.AdamW(0.1, parameters=model.parameters())
        optimizer = pm.optimizer.AdamW(0.1, parameters=model.to(dtype=kind).parameters())
        return model, pm.optimizer.DistributedOptimizer(optimizer, model.layout)

    def step(model, optimizer, busy, saves=False):
        model(busy).backward()
        if kind == "Paddle's":
            pm.sync_gradients(model, model.layout)
        optimizer.step()
        for is_first in (True, False):
            if saves and is_first == saves_first:
                pm.save_checkpoint(shared_path, model, optimizer)
            optimizer.clear_grad(set_to_zero)

    unbroken, resumed = start(ep=4), start(ep=2, sharding=1 if kind == "Paddle's" else 4)
    step(*unbroken, [0, 1])
    step(*unbroken, [2], saves=True)
    pm.load_checkpoint(shared_path, *resumed)
    for job in (unbroken, resumed):
        step(*job, [0])
    assert first_values(resumed[0]) == pytest.approx(first_values(unbroken[0]), rel=1e-6)


@with_own_experts_on_nccl
@pytest.mark.parametrize("degrees", [{"dp_degree": 4}, FLEET_EP], ids=["dp", "ep_degree"])
def test_a_resume_under_fleet(degrees, shared_path, request):
    request.addfinalizer(forget_fleet)
    layout, found = init_fleet(**degrees), []
    layout = layout if layout.ep > 1 else pm.Layout(ep=2)
    for resumes in (False, True):
        wrapped = fleet.distributed_model(model := Model(layout))
        adamw = pm.optimizer.AdamW(0.1, parameters=model.parameters())
        optimizer = fleet.distributed_optimizer(adamw)
        if resumes:
            pm.load_checkpoint(shared_path, wrapped, optimizer)
        for step in range(resumes, 2):
            wrapped().backward()
            pm.sync_gradients(model, layout)
            optimizer.step()
            optimizer.clear_grad()
            if not step:
                pm.save_checkpoint(shared_path, wrapped, optimizer)
        found.append(first_values(model))
    assert found[0] == found[1]
