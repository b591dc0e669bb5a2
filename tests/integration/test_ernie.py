"""ERNIE's own clip and hooks, as PaddleFormers has them. Its model needs a GPU."""

import importlib
import sys
from types import SimpleNamespace

import paddle
import pytest
from paddle.distributed import fleet

import paddle_moe as pm
from support import ranks
from support.tensors import parameter, values
from support.trainers import Sum, Tokens, arguments, mixed, on_the_cpu, weights_of

pytestmark = on_the_cpu


@pytest.fixture
def ernie(monkeypatch):
    """The module of its trainer, which imports float8 kernels that only a GPU build has."""
    monkeypatch.setitem(sys.modules, "paddle.incubate.fp8", SimpleNamespace(deep_gemm=None))
    return importlib.import_module(
        "paddleformers.cli.train.ernie_pretrain.src.trainers.pretraining_trainer"
    )


@pytest.mark.ranks(2, "trainer")
@pytest.mark.parametrize("limit", [1.3, 0])
def test_its_optimizer_and_moe_clip(ernie, shared_path, limit):
    from paddleformers.trainer import Trainer

    class Ernies(Trainer):
        create_optimizer = ernie.PretrainingTrainer.create_optimizer

    def trained(kind):
        model = Sum(12, ranks.mine(3, 4))
        model.weights[1].no_sync = True
        options = {"max_grad_norm": limit, "adam_epsilon": 1.0, "learning_rate": 1.0}
        settings = arguments(shared_path, max_steps=1, use_expert_parallel=True, **options)
        vars(settings).update(use_moe=True, train_moe_only=False, moe_gate_lr_ratio=None)
        trainer = kind(model, args=settings, train_dataset=Tokens())
        trainer.train()
        return trainer

    ours = trained(mixed(Ernies))
    clipped = [each * (0.1 if limit else 1) for each in ours.model.gradients]
    assert weights_of(ours.model) == pytest.approx([-g / (g + 1) for g in clipped])
    stat = {"global_grad_norm": 13, "local_grad_norm": 12, "moe_grad_norm": 5}
    assert ours.global_norm_clip.stat == stat
    if limit:
        assert trained(Ernies).optimizer._grad_clip.stat == stat


def test_its_local_clip_stays(ernie, tmp_path):
    trainer = mixed()(Sum(3, 4), args=arguments(tmp_path))
    clip = ernie.ClipGradForMOEByGlobalNorm(1.0, local_clip=True)
    trainer.optimizer = paddle.optimizer.SGD(1.0, trainer.model.parameters(), grad_clip=clip)
    trainer.create_optimizer()
    assert type(clip) is ernie.ClipGradForMOEByGlobalNorm and trainer.global_norm_clip is None


@pytest.mark.ranks(2, "trainer")
@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
@pytest.mark.parametrize("has_groups", [False, True])
def test_log_global_grad_norm_over_two_stages(optimizers, has_groups, ernie, monkeypatch):
    ranks.init_fleet(pp_degree=2)
    logged = {}
    monkeypatch.setattr(ernie, "global_training_logs", logged)
    monkeypatch.setattr(ernie, "global_training_logs_enabled", lambda: True)
    weights = [parameter([12], need_clip="pp_non_distributed"), parameter([ranks.mine(3, 4)])]
    clip = pm.ClipGradByGlobalNorm(1.3, verify=True)
    given = [{"params": [each]} for each in weights] if has_groups else weights
    optimizer = fleet.distributed_optimizer(clip.attach(optimizers.SGD(1.0, given)))
    settings = SimpleNamespace(log_global_grad_norm=True, max_grad_norm=1.3)
    ernie.PretrainingTrainer._new_gradclip(SimpleNamespace(optimizer=optimizer, args=settings))
    optimizer.step()
    assert logged == {"global_grad_norm": pytest.approx(13)}
    assert [values(each)[0] for each in weights] == pytest.approx([-1.2, ranks.mine(-0.3, -0.4)])
