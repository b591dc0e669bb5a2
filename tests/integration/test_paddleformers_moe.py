"""PaddleFormers' MoE layers, whose LayerList has None for other ranks' experts."""

import contextlib
import math
import sys
from types import SimpleNamespace

import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence_parallel

import paddle_moe as pm
from support import ranks
from support.foreign_moe import BUSY_RANKS, EXPERTS, INNER, WIDTH, Job, Kind, Model, small_buckets
from support.runs import fresh_amp_state
from support.trainers import on_the_cpu

__all__ = ["fresh_amp_state", "small_buckets"]
pytestmark = [*on_the_cpu, pytest.mark.ranks(4, "own-experts")]
in_both_types = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def swiglu(x, gate_and_up, down):
    gate, up = (x @ gate_and_up).split(2, -1)
    return (nn.functional.silu(gate) * up) @ down


MODULAR = Kind(
    gate="gate.weight",
    gate_bias=None,
    scores=nn.functional.softmax,
    expert_shapes=(
        ("up_gate_proj.weight", (WIDTH, 2 * INNER)),
        ("down_proj.weight", (INNER, WIDTH)),
    ),
    expert=swiglu,
)
PLAIN = MODULAR._replace(choices=BUSY_RANKS)  # MoELayer fails on a rank that gets no token


@pytest.fixture(autouse=True)
def without_gpu_kernels(monkeypatch):
    """The layers import DeepEP, which is built for GPUs only, and look for it even if unused."""
    kernels = SimpleNamespace(is_deep_ep_available=lambda: False)
    monkeypatch.setitem(sys.modules, "paddlefleet_ops", kernels)
    monkeypatch.setattr("paddleformers.transformers.token_dispatcher.fused_dispatch", print)
    yield
    ranks.forget_fleet()


def config(**options):
    from paddleformers.transformers import PretrainedConfig

    made = PretrainedConfig(**options)
    made.hidden_size, made.scoring_func, made.fuse_swiglu = WIDTH, "softmax", False
    made.moe_token_dispatcher_type, made.router_aux_loss_coef = "alltoall", 0.0
    return made


def modular_job(dtype="float32", wraps=False, ep=2, tp=1, sharding=None):
    """ModularMoELayer takes its groups from fleet's `ep_degree`."""
    from paddleformers.nn.mlp import MLP
    from paddleformers.nn.moe_deepep.modular_moe_layer import ModularMoELayer

    degrees = {"mp_degree": tp, "sharding_degree": 4 // tp}
    if ep > 1:
        order = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
        degrees |= {"ep_degree": ep, "moe_sharding_degree": 4 // ep, "order": order}
    layout = ranks.init_fleet(split_param=True, **degrees)
    if sharding:
        layout = pm.Layout(ep=ep, sharding=sharding)

    def layer():
        return ModularMoELayer(
            hidden_size=WIDTH,
            moe_intermediate_size=INNER,
            num_experts=EXPERTS,
            num_shared_experts=0,
            num_experts_per_tok=2,
            norm_topk_prob=False,
            expert_activation="silu",
            moe_config={"seq_aux": False},
            model_type="qwen3_moe",
            expert_class=MLP,
            transpose_gate_weight=False,
            pretrained_config=config(tensor_model_parallel_size=tp),
        )

    model = Model(layer)
    for each in model.layers if tp > 1 else ():  # or an expert would get each token tp times
        each.register_forward_pre_hook(lambda _, x: sequence_parallel.ScatterOp.apply(*x))
        each.register_forward_post_hook(lambda _, x, y: sequence_parallel.GatherOp.apply(y))
        sequence_parallel.mark_as_sequence_parallel_parameter(each.gate.weight)
    return Job(MODULAR, model, layout, dtype, wraps)


def plain_job(dtype="float32", wraps=False):
    """MoELayer spreads its experts over fleet's data-parallel group."""
    from paddleformers.nn.mlp import MLP
    from paddleformers.transformers.moe_gate import PretrainedMoEGate
    from paddleformers.transformers.moe_layer import MoELayer

    class Gate(PretrainedMoEGate):  # which leaves its weight and forward to each model
        def __init__(self):
            super().__init__(config(), EXPERTS, WIDTH)
            self.weight = self.create_parameter([WIDTH, EXPERTS])

        def forward(self, x):
            return self.topkgating(self.gate_score_func(x.astype("float32") @ self.weight))

    tp_group = ranks.init_fleet(dp_degree=2, mp_degree=2).tp_group
    expert = {"config": config(), "intermediate_size": INNER, "fuse_up_gate": True}
    model = Model(lambda: MoELayer(config(), EXPERTS, MLP, expert, Gate()))
    layout = pm.Layout.from_groups(tp_group=tp_group, ep_group=model.layers[0].moe_group)
    return Job(PLAIN, model, layout, dtype, wraps)


def holding_back(job):
    """Beside bf16 weights, the float32 gates fill a bucket of DataParallel's in mid-backward.

    A rank with idle experts would start it on the other side of an all-to-all, and hang.
    """
    is_at_risk = job.wraps and job.dtype == "bfloat16"
    return job.forward.no_sync() if is_at_risk else contextlib.nullcontext()


@in_both_types
@pytest.mark.parametrize(
    "options", [{}, {"sharding": 1}, {"wraps": True}], ids=["ZeRO", "replicas", "DataParallel"]
)
def test_the_modular_layer_follows_float64(options, dtype):
    job = modular_job(dtype, **options)
    with holding_back(job):
        # Without DistributedOptimizer, gradient_norms refuses a fleet that has a sharding degree.
        job.train(by_name=not job.wraps).assert_follows_the_reference()


@in_both_types
@pytest.mark.parametrize("wraps", [False, True], ids=["DistributedOptimizer", "DataParallel"])
def test_the_layer_over_the_data_parallel_group_follows_float64(wraps, dtype):
    with holding_back(job := plain_job(dtype, wraps)):
        job.train().assert_follows_the_reference()


@in_both_types
def test_a_checkpoint_resumes_at_another_ep(dtype, shared_path):
    modular_job(dtype).train(range(3)).save(shared_path / "saved")
    for ep in (4, 1):
        modular_job(dtype, ep=ep).finish_from(shared_path / "saved").assert_follows_the_reference()


def test_its_is_distributed_does_not_make_a_whole_expert_a_shard_over_tp(shared_path):
    first = modular_job(tp=2)
    assert all(each.is_distributed for each in first.model.layers[0].experts.parameters())
    first.train(range(3)).save(shared_path / "saved")
    modular_job(ep=4).finish_from(shared_path / "saved").assert_follows_the_reference()


@pytest.mark.parametrize("declares_first", [False, True])
@pytest.mark.parametrize("over", ["tp", "dp"])
def test_ernies_layer_may_mark_its_experts_before_or_after_the_call(over, declares_first):
    """Its dispatch needs CUDA, so the loss is a sum of the weights."""
    from paddleformers.nn.moe.moe_alltoall_layer import MOEAlltoAllLayer

    ranks.init_fleet(mp_degree=2, dp_degree=2)
    topology = fleet.get_hybrid_communicate_group()
    groups = {"tp": topology.get_model_parallel_group(), "dp": topology.get_data_parallel_group()}
    alone = pm.Layout().tp_group
    layout = pm.Layout.from_groups(
        tp_group=groups["tp"], ep_group=groups[over], expert_tp_group=alone
    )

    def linear(value):
        return nn.Linear(3, 3, nn.initializer.Constant(value), bias_attr=False)

    experts = nn.LayerList([linear(n) if n // 2 == layout.ep_rank else None for n in range(4)])
    gate = linear(0)
    gate.config = None
    if declares_first:
        pm.sharding.declare_experts(experts, layout)
    layer = MOEAlltoAllLayer(gate, experts, 0, group=groups[over])
    if not declares_first:
        pm.sharding.declare_experts(experts, layout)
    clip = pm.ClipGradByGlobalNorm(math.inf, verify=True)
    sgd = pm.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip)
    optimizer = pm.optimizer.DistributedOptimizer(sgd, layout)
    sum(each.sum() for each in layer.parameters()).backward()
    optimizer.step()
    assert (clip.norms["gate"], clip.norms["expert"]) == pytest.approx((3, 6))
    gathered = pm.gather_state_dict(layer, layout)
    assert [gathered[f"experts.{n}.weight"].mean().item() for n in range(4)] == [-1, 0, 1, 2]
