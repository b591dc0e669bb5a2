"""PaddleFormers' trainer with the mixin, against the same trainer without."""

import math
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_moe as pm
from paddle_moe._paddle.optimizers import innermost
from paddle_moe.paddleformers import TrainerMixin
from support import ranks
from support.decoders import tiny_decoder
from support.models import tiny_gpt2
from support.trainers import Sum, Tokens, arguments, mixed, on_the_cpu, tiny_moe, weights_of

pytestmark = on_the_cpu
two_ranks = pytest.mark.ranks(2, "trainer")
# A large epsilon, or Adam would hide the clip's factor and blow up the rounding of tiny gradients.
UNUSUAL = {
    **{"learning_rate": 0.02, "lr_scheduler_type": "cosine", "warmup_steps": 1, "max_steps": 4},
    **{"weight_decay": 0.3, "adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 0.01},
    "max_grad_norm": 0.1,
}
STAGE_1 = {"sharding": "stage1", "sharding_parallel_size": 2, "split_param": False}
each_setting = pytest.mark.parametrize(
    "setting",
    [{}, {"max_grad_norm": 0}, {"gradient_accumulation_steps": 3}],
    ids=["unusual", "no limit", "accumulation"],
)


def unchanged():
    from paddleformers.trainer import Trainer

    return Trainer


def stock():
    """But for the router's strided gradient, which DataParallel would leave out."""

    class Stock(unchanged()):
        def train(self, *arguments):
            for name, weight in self.model.named_parameters():
                if name.endswith("router.weight") and not isinstance(self, TrainerMixin):
                    weight.register_hook(lambda gradient: gradient.contiguous())
            return super().train(*arguments)

    return Stock


def train(kind, folder, *, model=tiny_moe, resume=None, given=None, **options):
    with paddle.utils.unique_name.guard():  # as in a new process
        model = model()
        given = given(model) if given else {}
        settings = arguments(folder, **UNUSUAL | options)
        trainer = kind(model, args=settings, train_dataset=Tokens(), **given)
        trainer.train(resume and str(resume))
    return trainer


def assert_same_weights(ours, theirs):
    assert np.abs(weights_of(theirs.model) - weights_of(tiny_moe())).max() > 0.01
    np.testing.assert_allclose(weights_of(ours.model), weights_of(theirs.model), 0, 1e-5)


def inner_of(trainer):
    return innermost(trainer.optimizer)


def with_main_grads(base):
    """As amp_master_grad does for half types only. The trainer's ZeRO counts on these wrappers."""

    class WithMainGrads(base):
        def create_optimizer(self, lr_scheduler=None):
            mix_precision_utils.MixPrecisionLayer(self.model, dtype="bfloat16")
            inner = super().create_optimizer(lr_scheduler)
            self.optimizer = mix_precision_utils.MixPrecisionOptimizer(inner)
            return self.optimizer

    return WithMainGrads


@each_setting
@pytest.mark.parametrize("world", [1, pytest.param(2, marks=two_ranks)])
def test_the_same_weights(shared_path, setting, world):
    ours, theirs = (train(kind, shared_path, **setting) for kind in (mixed(), stock()))
    assert_same_weights(ours, theirs)
    assert (type(ours.optimizer), ours.args.world_size) == (pm.optimizer.AdamW, world)
    assert ours.global_norm_clip.last_norm > UNUSUAL["max_grad_norm"]


@two_ranks
def test_a_strided_gradient_is_reduced_under_data_parallelism(shared_path):
    """GPT-OSS uses its router's weight transposed."""
    ours, theirs = (train(kind, shared_path) for kind in (mixed(), unchanged()))
    assert len(set(ranks.on_every_rank(weights_of(ours.model).tobytes()))) == 1
    assert len(set(ranks.on_every_rank(weights_of(theirs.model).tobytes()))) == 2


@two_ranks
@each_setting
def test_the_same_weights_and_logged_norm_with_stage_1(shared_path, setting):
    base, options = with_main_grads(stock()), STAGE_1 | setting
    ours, theirs = (train(kind, shared_path, **options) for kind in (mixed(base), base))
    assert_same_weights(ours, theirs)
    assert type(inner_of(ours)) is pm.optimizer.AdamW
    if ours.args.max_grad_norm:
        logged = [each.global_training_logs["global_norm"] for each in (ours, theirs)]
        assert logged[0] == pytest.approx(ours.global_norm_clip.last_norm, rel=1e-12)
        assert logged[0] == pytest.approx(logged[1], rel=1e-5)


@pytest.mark.parametrize("first", ["stock", "ours"])
@pytest.mark.parametrize(
    "form", ["unified_checkpoint", "sharding_io", pytest.param("flex_checkpoint", marks=two_ranks)]
)
def test_checkpoints_go_both_ways(shared_path, first, form):
    saving = {"save_checkpoint_format": form, "load_checkpoint_format": form, "save_to_hf": False}
    saving |= {"save_strategy": "steps", "save_steps": 2, "convert_from_hf": False}
    base = stock()
    if form == "flex_checkpoint":  # which needs fleet
        base, saving = with_main_grads(base), saving | STAGE_1
    kinds = (base, mixed(base)) if first == "stock" else (mixed(base), base)
    whole = train(kinds[0], shared_path / "a", **saving)
    resumed = train(kinds[1], shared_path / "b", resume=shared_path / "a/checkpoint-2", **saving)
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize(
    "layout",
    ["alone", pytest.param("dp", marks=two_ranks), pytest.param("ZeRO", marks=two_ranks)],
)
@pytest.mark.parametrize("limit", [0.1, 0])
def test_one_nan_on_one_rank_skips_one_step(shared_path, layout, limit):
    from paddleformers.trainer import TrainerCallback

    history = []

    class Spoil(TrainerCallback):
        def on_optimizer_begin(self, args, state, control, model, **_):
            history.append(weights_of(model))
            if state.global_step == 1 and dist.get_rank() == dist.get_world_size() - 1:
                for each in model.parameters():  # ZeRO leaves this rank only some
                    gradient = getattr(each, "main_grad", each.grad)
                    gradient is None or gradient.detach().scale_(math.nan)

    is_zero = layout == "ZeRO"
    kind, options = mixed(with_main_grads(stock()) if is_zero else None), {"warmup_steps": 0}
    options |= {"max_grad_norm": limit} | (STAGE_1 if is_zero else {})
    with pytest.warns(RuntimeWarning, match="step skipped"):
        trainer = train(kind, shared_path, given=lambda _: {"callbacks": [Spoil()]}, **options)
    history.append(weights_of(trainer.model))
    assert [bool(np.any(each)) for each in np.diff(history, axis=0)] == [True, False, True, True]
    assert np.isfinite(history).all() and trainer.global_norm_clip.skipped_steps == 1
    assert layout == "alone" or len(set(ranks.on_every_rank(history[-1].tobytes()))) == 1


def test_a_subclass_with_its_own_optimizer_and_groups(tmp_path):
    class Own(stock()):
        def create_optimizer(self, lr_scheduler=None):
            first, second = self.model.parameters()
            groups = [{"params": [first]}, {"params": [second], "learning_rate": 2.0}]
            clip = paddle.nn.ClipGradByGlobalNorm(1.0)
            self.optimizer = paddle.optimizer.SGD(1.0, groups, grad_clip=clip)

    trainer = train(mixed(Own), tmp_path, model=lambda: Sum(3, 4), max_steps=1)
    assert weights_of(trainer.model) == pytest.approx([-0.6, -1.6])  # one norm, of 5
    assert type(trainer.optimizer) is pm.optimizer.SGD


def test_a_subclass_that_sets_its_clip_late_and_keeps_it(tmp_path):
    class Own(mixed()):
        def create_optimizer(self, lr_scheduler=None):
            self.optimizer = paddle.optimizer.SGD(1.0, self.model.parameters())
            super().create_optimizer(lr_scheduler)
            if self.optimizer._grad_clip is None:
                self.optimizer._grad_clip = self.clip = paddle.nn.ClipGradByGlobalNorm(1.0)

        def optimizer_step(self, *arguments, **options):
            super().optimizer_step(*arguments, **options)
            self.clip.clip_norm = 0.1

    trainer = train(Own, tmp_path, model=lambda: Sum(3, 4), max_steps=2)
    assert weights_of(trainer.model) == pytest.approx([-0.66, -0.88])
    assert trainer.global_norm_clip is trainer.clip


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match=r"class Ours\(TrainerMixin, Trainer\)"):
        type("Ours", (unchanged(), TrainerMixin), {})


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=two_ranks)])
def test_adaptive_rules_resume(shared_path, world):
    rules = [
        pm.adaptive.AdaGC(0.5, warmup_steps=1),
        pm.adaptive.ZClip(z_thresh=0.1, warmup_steps=1),
    ]
    kind, form = mixed(clip_options={"adaptive": rules, "exact": True}), "unified_checkpoint"
    saving = {"save_checkpoint_format": form, "load_checkpoint_format": form}
    saving |= {"save_strategy": "steps", "save_steps": 2, "max_grad_norm": 9, "learning_rate": 0.1}
    whole, folder = train(kind, shared_path / "a", **saving), shared_path / "a/checkpoint-2"
    assert_same_weights(train(kind, shared_path / "b", resume=folder, **saving), whole)
    next(folder.glob(f"paddle_moe_clip*.{dist.get_rank()}.json")).unlink()
    with pytest.warns(UserWarning, match="start anew"):
        train(kind, shared_path / "c", resume=folder, **saving)


def test_the_trainers_own_groups(tmp_path):
    def grouped(base):
        class Grouped(base):
            def __init__(self, model, **options):
                super().__init__(model, **options)
                every = model.parameters()
                own = {"params": every[5:], "weight_decay": 0.9, "learning_rate": 0.5}
                self.set_optimizer_grouped_parameters([{"params": every[:5]}, own])

        return train(Grouped, tmp_path, max_grad_norm=0)  # Paddle's clip is one for each group

    assert_same_weights(grouped(mixed()), grouped(stock()))


def test_an_optimizer_that_is_passed_in(tmp_path):
    def given(model):
        rate = paddle.optimizer.lr.StepDecay(0.02, 1)
        options = {"grad_clip": paddle.nn.ClipGradByGlobalNorm(0.1), "epsilon": 0.01}
        options |= {"parameters": model.parameters(), "use_multi_tensor": False}
        return {"optimizers": (paddle.optimizer.Adam(rate, **options), rate)}

    ours, theirs = (train(kind, tmp_path, given=given) for kind in (mixed(), stock()))
    assert_same_weights(ours, theirs)
    assert (type(ours.optimizer), ours.global_norm_clip.clip_norm) == (pm.optimizer.Adam, 0.1)


def test_an_optimizer_that_we_have_not_fused_stays(tmp_path):
    ours, theirs = (train(kind, tmp_path, optim="adamw_mini") for kind in (mixed(), stock()))
    assert_same_weights(ours, theirs)
    assert type(ours.optimizer) is type(theirs.optimizer)
    assert ours.global_norm_clip.last_norm > 0.1


def test_an_offloaded_optimizer_stays(tmp_path):
    trainer = mixed()(Sum(3, 4), args=arguments(tmp_path))
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    trainer.optimizer = paddle.optimizer.AdamW(
        parameters=trainer.model.parameters(), grad_clip=clip
    )
    trainer.args.tensorwise_offload_optimizer = True  # late, or the trainer would patch Paddle
    trainer.create_optimizer()
    assert type(trainer.optimizer) is paddle.optimizer.AdamW and trainer.global_norm_clip is clip


@two_ranks
@pytest.mark.parametrize(("verify", "expected"), [(None, ["all_reduce"]), (False, [])])
def test_the_clips_all_reduce_under_data_parallelism(shared_path, verify, expected):
    kind = mixed(clip_options={"verify": verify})
    trainer = train(kind, shared_path, model=lambda: Sum(3, 4), max_steps=1)
    with ranks.counting_collectives() as calls:
        trainer.optimizer.step()
    assert calls == expected


def test_options_for_the_clip(tmp_path):
    def clip_with(**options):
        kind = mixed(clip_options=options)
        return train(kind, tmp_path, model=lambda: Sum(3, 4), max_steps=1).global_norm_clip

    assert clip_with(norm_type=1).last_norm == 7
    with pytest.raises(ValueError, match="max_grad_norm"):
        clip_with(clip_norm=1)
    with pytest.raises(TypeError, match="norm_typo"):
        clip_with(norm_typo=1)


def test_another_kind_of_clip_stays(tmp_path):
    def given(model):
        rate, clip = paddle.optimizer.lr.StepDecay(1.0, 9), paddle.nn.ClipGradByValue(3.5)
        return {"optimizers": (paddle.optimizer.SGD(rate, model.parameters(), None, clip), rate)}

    kind = mixed(clip_options={"verify": True})
    with pytest.raises(ValueError, match="clip_options would have no effect"):
        train(kind, tmp_path, model=lambda: Sum(3, 4), given=given, max_steps=1)
    trainer = train(mixed(), tmp_path, model=lambda: Sum(3, 4), given=given, max_steps=1)
    assert weights_of(trainer.model).tolist() == [-3, -3.5]


@two_ranks
def test_experts_over_the_data_parallel_ranks(shared_path):
    def model():
        made = Sum(12, ranks.mine(3, 4))
        made.weights[1].no_sync = made.weights[1].expert = True
        return made

    trainer = train(mixed(), shared_path, model=model, use_expert_parallel=True, max_steps=1)
    assert trainer.global_norm_clip.stat == {
        "global_grad_norm": 13,
        "local_grad_norm": 12,
        "moe_grad_norm": 5,
    }


@two_ranks
@pytest.mark.parametrize("stage", ["stage2", "stage3"])
def test_later_stages_are_left_alone(shared_path, stage):
    settings = arguments(shared_path, **STAGE_1 | {"sharding": stage})
    trainer = mixed()(Sum(3, 4), args=settings)
    with pytest.warns(UserWarning, match="stage2 and stage3"):
        trainer.create_optimizer_and_scheduler(1)
    assert type(trainer.optimizer) is paddle.optimizer.AdamW and trainer.global_norm_clip is None


def test_importing_changes_nothing():
    script = """
import sys, paddle, paddle_moe
assert not [name for name in sys.modules if name.split(".")[0] in ("paddleformers", "transformers")]
assert "paddle_moe.paddleformers" not in sys.modules
import paddleformers.trainer.trainer as theirs
owners = [theirs, theirs.Trainer, paddle.nn, paddle.optimizer, *paddle.optimizer.AdamW.__mro__]
before = [dict(vars(each)) for each in owners]
from paddle_moe.paddleformers import TrainerMixin
class OurTrainer(TrainerMixin, theirs.Trainer): pass
assert before == [dict(vars(each)) for each in owners]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("kind", [mixed, unchanged])
@pytest.mark.parametrize("model", [lambda: tiny_decoder("mixtral"), tiny_gpt2])
def test_our_models_are_refused_as_they_would_shift_the_labels_again(tmp_path, kind, model):
    with pytest.raises(TypeError, match="labels are shifted already.* loop of your own"):
        kind()(model(), args=arguments(tmp_path))
    tiny_gpt2().config.use_cache = False  # which is no sign of a trainer


def test_a_half_type_model_gets_masters_under_o1_too_and_resumes(tmp_path):
    def model():
        return tiny_moe().to(dtype="bfloat16")

    options = {"bf16": True, "fp16_opt_level": "O1", "learning_rate": 1e-3, "save_steps": 2}
    options |= {f"{way}_checkpoint_format": "sharding_io" for way in ("save", "load")}
    options |= {"save_strategy": "steps", "save_to_hf": False, "convert_from_hf": False}
    whole = train(mixed(), tmp_path / "a", model=model, **options)
    masters = whole.optimizer.state_dict()["master_weights"]
    assert masters.keys() == {each.name for each in whole.model.parameters()}
    folder = tmp_path / "a/checkpoint-2"
    resumed = train(mixed(), tmp_path / "b", model=model, resume=folder, **options)
    assert weights_of(resumed.model).tolist() == weights_of(whole.model).tolist()


@pytest.mark.parametrize("form", ["sharding_io", "unified_checkpoint"])
def test_compact_state_follows_full_state_and_resumes(tmp_path, form):
    def model():
        return tiny_moe().to(dtype="bfloat16")

    options = {"bf16": True, "fp16_opt_level": "O2", "learning_rate": 1e-3, "save_steps": 2}
    options |= {f"{way}_checkpoint_format": form for way in ("save", "load")}
    options |= {"save_strategy": "steps", "save_to_hf": False, "convert_from_hf": False}
    kind = mixed(compact_state=True)
    whole, full = (
        train(k, tmp_path / n, model=model, **options) for n, k in (("a", kind), ("f", mixed()))
    )
    state = innermost(whole.optimizer).rule_state
    kept = (each for weight in whole.model.parameters() for each in state.of(weight).values())
    assert {each.element_size() for each in kept if each.size > 1} == {2}
    np.testing.assert_allclose(weights_of(whole.model), weights_of(full.model), 2**-7, 1e-4)
    resumed = train(
        kind, tmp_path / "b", model=model, resume=tmp_path / "a/checkpoint-2", **options
    )
    assert weights_of(resumed.model).tolist() == weights_of(whole.model).tolist()


def test_compact_state_is_refused_where_it_would_have_no_effect(tmp_path):
    with pytest.raises(ValueError, match="compact_state would have no effect"):
        train(mixed(compact_state=True), tmp_path, optim="adamw_mini")


def test_a_max_norm_that_the_run_has_set_comes_back(tmp_path):
    class Lowering(mixed()):
        def training_step(self, *given, **named):
            if self.state.global_step == 1:
                self.global_norm_clip.clip_norm = 0.01
            return super().training_step(*given, **named)

    options = {f"{way}_checkpoint_format": "sharding_io" for way in ("save", "load")}
    options |= {"save_strategy": "steps", "save_steps": 2}
    options |= {"save_to_hf": False, "convert_from_hf": False}
    train(Lowering, tmp_path / "a", **options)
    folder = tmp_path / "a/checkpoint-2"
    for _ in ("at the same degrees", "at others"):
        resumed = train(Lowering, tmp_path / "b", resume=folder, **options)
        assert resumed.global_norm_clip.clip_norm == 0.01
        [file] = folder.glob("paddle_moe_clip-*")
        file.rename(folder / "paddle_moe_clip-2-1-1-1-1.0.json")


@pytest.fixture
def paddlefleets_trainer():
    """PaddleFormers' own source, under the name that it has inside PaddleFleet."""
    from paddleformers.trainer import trainer

    module = types.ModuleType("paddlefleet.trainer.trainer")
    module.__package__, module.__file__ = trainer.__package__, trainer.__file__
    exec(compile(Path(trainer.__file__).read_bytes(), trainer.__file__, "exec"), vars(module))
    return module.Trainer


def test_paddlefleets_trainer_is_taken_for_paddleformers(tmp_path, paddlefleets_trainer):
    def model():
        return tiny_moe().to(dtype="bfloat16")

    options = {"bf16": True, "fp16_opt_level": "O1"}
    trained = train(mixed(paddlefleets_trainer), tmp_path, model=model, **options)
    masters = trained.optimizer.state_dict()["master_weights"]
    assert masters.keys() == {each.name for each in trained.model.parameters()}
    with pytest.raises(TypeError, match="labels are shifted already"):
        paddlefleets_trainer(tiny_gpt2(), args=arguments(tmp_path))
