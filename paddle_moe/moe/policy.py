"""Says how the MoE layer is sharded."""

from paddle import nn

from paddle_moe.layout.replica_check import broadcast_to_replicas
from paddle_moe.moe.experts import ParallelExperts
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.mlp import MLP, GatedMLP
from paddle_moe.sharding import (
    ColumnParallelLinear,
    ModulePolicyDescription,
    ParallelDropout,
    Policy,
    RowParallelLinear,
    register_policy,
)
from paddle_moe.sharding import SubModuleReplacementDescription as Replace

Descriptions = dict[type[nn.Layer], ModulePolicyDescription]


def mlp_descriptions() -> Descriptions:
    return {
        kind: ModulePolicyDescription(
            sub_module_replacement=[
                Replace("up_proj", ColumnParallelLinear, {"parts": parts}),
                Replace("down_proj", RowParallelLinear),
            ]
        )
        for kind, parts in ((MLP, 1), (GatedMLP, 2))
    }


@register_policy(MoELayer)
class MoEPolicy(Policy):
    """Shards experts over `ep` and `expert_tp`, and shared ones over `tp`, but not the router."""

    applies_inside_other_models = True

    def module_policy(self) -> Descriptions:
        replacements = [Replace("experts", ParallelExperts)]
        shared: Descriptions = {}
        if self.layout.tp > 1:
            shared = mlp_descriptions()
            replacements.append(Replace("dropout", ParallelDropout))
        own = ModulePolicyDescription({"layout": self.layout}, {}, replacements)
        return {MoELayer: own, **shared}

    def postprocess(self) -> None:
        # Before a wrapper adds the hooks that fill `main_grad`, which ours should come before.
        for layer in self.model.sublayers(include_self=True):
            if isinstance(layer, ParallelExperts):
                layer.expect_reduction(is_due=False)
            elif isinstance(layer, MoELayer) and layer.correction_bias is not None:
                broadcast_to_replicas([layer.correction_bias], self.layout)
