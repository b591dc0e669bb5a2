"""A load gives each weight the rule that it was saved with, and the run goes on as it would."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_moe as pm
from paddle_moe.optimizer.muon import choice
from support.ranks import init_fleet, on_every_rank
from support.tensors import bits

WAYS = pytest.mark.parametrize("way", ["state_dict", "checkpoint"])


class Mixer(nn.Conv1DTranspose):
    pass


class EmbeddingProjection(nn.Linear):
    pass


def earlier_choice(parameter, *_):
    """Muon for the Mixer and AdamW for the EmbeddingProjection, which now take the other."""
    return parameter.ndim > 1 and "embed" not in parameter.name


class Run:
    """Trains on gradients that depend on nothing but the step."""

    def __init__(self, is_earlier=False, wrap=None, groups=None, **options):
        paddle.seed(0)
        with paddle.utils.unique_name.guard():
            layers = Mixer(4, 6, 3), nn.Linear(32, 48), EmbeddingProjection(4, 6)
        self.model = nn.LayerDict(dict(zip("afe", layers, strict=True)))
        if options.get("compact_state"):
            self.model.to(dtype="bfloat16")
        with pytest.MonkeyPatch.context() as patch:
            if is_earlier:
                patch.setattr(choice, "_takes_muon", earlier_choice)
            given = groups(self.model) if groups else self.model
            self.muon = pm.optimizer.Muon(0.1, given, **options)
        self.optimizer = wrap(self.muon) if wrap else self.muon

    def step(self, *numbers):
        for number in numbers:
            random = np.random.default_rng(number)
            for each in self.model.parameters():
                gradient = paddle.to_tensor(random.normal(size=each.shape), "float32")
                (each.astype("float32") * gradient).sum().backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
        return self

    def resume(self, saved, way, folder):
        if way == "checkpoint":
            pm.save_checkpoint(folder, saved.model, saved.optimizer)
            pm.load_checkpoint(folder, self.model, self.optimizer)
        else:
            self.model.set_state_dict(saved.model.state_dict())
            self.optimizer.set_state_dict(saved.optimizer.state_dict())
        return self

    def weights(self):
        return list(map(bits, self.model.parameters()))

    def on_muon(self):
        lines = pm.describe(self.model, pm.Layout()).splitlines()[2:]
        return {line[0] for line in lines if "Muon" in line}


def check_resumes(way, folder, steps_before, **options):
    old = Run(True, **options).step(0, 1)
    first = Run(**options).step(*steps_before).resume(old, way, folder / "a")
    second = Run(**options).resume(first, way, folder / "b").step(2)
    assert first.step(2).weights() == old.step(2).weights()
    third = Run(**options).step(*steps_before).resume(second, way, folder / "c")
    assert third.step(3).weights() == old.step(3).weights()
    new = Run(**options).step(0)  # whose state brings the present choice back
    assert third.resume(new, way, folder / "d").step(1).weights() == new.step(1).weights()


@WAYS
@pytest.mark.parametrize("steps_before", [(), (9,)])
@pytest.mark.parametrize("compact_state", [False, True])
def test_a_resumed_run_keeps_the_saved_rule(tmp_path, way, steps_before, compact_state):
    check_resumes(way, tmp_path, steps_before, compact_state=compact_state)


@pytest.mark.ranks(2)
@WAYS
@pytest.mark.parametrize(
    ("sharding", "steps_before", "compact_state"), [(1, (), False), (2, (), False), (2, (9,), True)]
)
def test_all_ranks_keep_the_saved_rule(shared_path, way, sharding, steps_before, compact_state):
    layout = pm.Layout(sharding=sharding)

    def wrap(muon):
        return pm.optimizer.DistributedOptimizer(muon, layout)

    run = Run(wrap=wrap)
    for name in "ae" * (sharding > 1):  # one rank has none of its state
        assert range(0) in on_every_rank(run.muon.rule_state.spans.get(run.model[name].weight.name))
    check_resumes(way, shared_path, steps_before, wrap=wrap, compact_state=compact_state)


@pytest.mark.ranks(2)
def test_the_saved_rule_follows_its_state_into_new_partitions():
    layout = pm.Layout(sharding=2)
    old, new = (Run(e, lambda m: pm.optimizer.DistributedOptimizer(m, layout)) for e in (1, 0))
    new.resume(old.step(0), "state_dict", None)
    for each in (old, new):
        each.model.f.weight.stop_gradient = True
    assert new.step(1).weights() == old.step(1).weights()


@pytest.mark.slow
@pytest.mark.ranks(4, "fleet")
@WAYS
@pytest.mark.parametrize("split_param", [False, True])
def test_the_ranks_of_fleets_zero_keep_the_saved_rule(shared_path, way, split_param):
    init_fleet(split_param, sharding_degree=4)
    old = Run(True, fleet.distributed_optimizer).step(0)
    new = Run(False, fleet.distributed_optimizer).resume(old, way, shared_path)
    assert new.step(1).weights() == old.step(1).weights()


def test_describe_and_a_copy_have_the_saved_rule():
    old, new = Run(True).step(0), Run()
    assert new.on_muon() == {"e", "f"}
    assert new.resume(old, "state_dict", None).on_muon() == {"a", "f"}
    assert copy.deepcopy(new).step(1).weights() == old.step(1).weights()


def asking_for_muon(model):
    pm.describe(model, pm.Layout())  # which learns the layers' classes
    rest = [*model.a.parameters(), *model.f.parameters()]
    return [{"params": rest}, {"params": model.e.parameters(), "use_muon": True}]


@WAYS
@pytest.mark.parametrize(
    "asked", [{"groups": asking_for_muon}, {"muon_exclude_patterns": ["f.weight"]}]
)
def test_a_rule_that_was_asked_for_raises_and_nothing_changes(tmp_path, way, asked):
    old, twin, new = Run(True).step(0), Run(**asked).step(5), Run(**asked).step(5)
    before = new.on_muon()
    pm.save_checkpoint(tmp_path, old.model, old.optimizer)
    with pytest.raises(ValueError, match=r"for '[ef].weight'.*\"use_muon\""):
        if way == "checkpoint":
            pm.load_checkpoint(tmp_path, new.model, new.optimizer)
        else:
            new.optimizer.set_state_dict(old.optimizer.state_dict())
    assert new.on_muon() == before
    assert new.step(6).weights() == twin.step(6).weights()


def test_a_weight_that_is_loaded_without_its_moments_takes_the_new_rule():
    old, new = Run(True).step(0), Run()
    state, prefix = old.optimizer.state_dict(), f"{new.model.a.weight.name}_"
    new.optimizer.set_state_dict({k: v for k, v in state.items() if not k.startswith(prefix)})
    assert new.step(1).on_muon() == {"f"}
