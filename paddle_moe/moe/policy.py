"""How the MoE layer is sharded."""

from paddle import nn

from paddle_moe.moe.experts import ParallelExperts
from paddle_moe.moe.layer import MoELayer
from paddle_moe.sharding import ModulePolicyDescription, ParallelDropout, Policy, register_policy
from paddle_moe.sharding import SubModuleReplacementDescription as Replace


@register_policy(MoELayer)
class MoEPolicy(Policy):
    """Experts are split over `ep` and `expert_tp`. The router stays whole."""

    applies_inside_other_models = True

    def module_policy(self) -> dict[type[nn.Layer], ModulePolicyDescription]:
        replacements = [Replace("experts", ParallelExperts)]
        if self.layout.tp > 1:
            replacements.append(Replace("dropout", ParallelDropout))
        return {MoELayer: ModulePolicyDescription({"layout": self.layout}, {}, replacements)}

    def postprocess(self) -> None:
        # Before a wrapper adds the hooks that fill `main_grad`, which ours should come before.
        for layer in self.model.sublayers(include_self=True):
            if isinstance(layer, ParallelExperts):
                layer.expect_sync(in_forward=False)
