"""Says how the decoder is sharded. Its MoE layers have a policy of their own."""

from functools import partial
from typing import Any

from paddle_moe import _checks
from paddle_moe.models.decoder.layers import Attention
from paddle_moe.models.decoder.model import CausalLM
from paddle_moe.moe.policy import Descriptions, mlp_descriptions
from paddle_moe.sharding import (
    ModulePolicyDescription,
    ParallelDropout,
    Policy,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
    register_policy,
    split_parameter,
    stages,
)
from paddle_moe.sharding import SubModuleReplacementDescription as Replace


@register_policy(CausalLM)
class CausalLMPolicy(Policy):
    """Shards a `CausalLM` for tensor, pipeline and expert parallelism.

    `tp` must divide the attention heads, and `ep` the experts. `pp` may be up to the number of
    layers. Shard the `CausalLM` itself: inside a model of your own, `shard_model` finds only its
    MoE layers.

    - The embedding and the head, tied or not, are sharded by vocabulary over `tp`, and padded to
      divide evenly.
    - The query and output projections are sharded by heads over `tp`. So are the key and value
      projections, if `tp` divides their heads. Otherwise each rank has a replica, and applies only
      the heads that its queries need.
    - Dense MLPs and shared experts are sharded along the intermediate dimension over `tp`.
      `up_proj` holds the gate and up projections side by side.
    - Experts are sharded over `ep`, and along the intermediate dimension over `expert_tp`.
    - Norms and routers are replicated. Backward sums over `tp` the gradients of Qwen3's `q_norm`
      and `k_norm` and of replicated heads, so the gradient norm counts them once.
    - Blocks are divided over `pp`, and keep their names. Earlier stages take the remainder. A tied
      embedding has a replica on the first stage and on the last, under the same names.

    You may freeze any weights, and add adapters such as LoRA after sharding. An adapter that would
    get a wrong gradient raises an error at the model's next call.

    - On `q_proj`, `k_proj` and `v_proj`, shard the adapter's output matrix with `split_parameter`,
      and set `sequence_parallel` on its input matrix. Where `tp` does not divide the key heads,
      leave adapters on `k_proj` and `v_proj` whole, with no attribute.
    - On experts, make each stack for all experts, and shard it with `split_experts`. Under
      `expert_tp`, set `sequence_parallel` on a stack that has no intermediate dimension.
    - An adapter on a router, a whole `MoELayer` or a whole block needs no attribute.
    - An adapter on another projection or on the head raises under `tp`.
    - Under `pp`, adapt only the layers for which `is_here` is true.
    """

    def preprocess(self) -> None:
        tp, heads = self.layout.tp, self.model.config.num_attention_heads
        self._tied = stages.tied_weight(self.model.embed_tokens, self.model.lm_head)
        _checks.divides("tp", tp, "num_attention_heads", heads)

    def module_policy(self) -> Descriptions:
        blocks = [f"layers.{index}" for index in range(len(self.model.layers))]
        others = stages.of_other_stages(self.layout, ["embed_tokens"], blocks, ["norm", "lm_head"])
        for name in others.keys() & {"embed_tokens", "lm_head"}:
            others[name] = stages.for_an_end(self.layout, self._tied)
        if self.layout.tp == 1:
            return {CausalLM: ModulePolicyDescription(dict(others))}
        parallel = {"embed_tokens": VocabParallelEmbedding, "lm_head": VocabParallelHead}
        vocabulary = [Replace(name, kind) for name, kind in parallel.items() if name not in others]
        return {
            CausalLM: ModulePolicyDescription(dict(others), {}, vocabulary),
            Attention: self._attention(),
            **mlp_descriptions(),
        }

    def postprocess(self) -> None:
        stages.tie_ends(self.layout, self._tied)

    def _attention(self) -> ModulePolicyDescription:
        config, layout = self.model.config, self.layout
        attributes: dict[str, Any] = {"layout": layout, "copied_heads": self._copied_heads()}
        if config.family.normalises_heads:
            attributes |= {"q_norm.layout": layout, "k_norm.layout": layout}
        split = ["q_proj"] if attributes["copied_heads"] else ["q_proj", "k_proj", "v_proj"]
        kinds = ["weight", "bias"] if config.attention_bias else ["weight"]
        by_heads = partial(split_parameter, granularity=config.head_dim)
        return ModulePolicyDescription(
            attributes,
            {f"{name}.{kind}": by_heads for name in split for kind in kinds},
            [
                Replace("o_proj", RowParallelLinear, {"granularity": config.head_dim}),
                Replace("dropout", ParallelDropout, {"split": True}),
            ],
        )

    def _copied_heads(self) -> tuple[int, ...]:
        """The one that this rank's queries share, or else one for each of them."""
        config, tp, rank = self.model.config, self.layout.tp, self.layout.tp_rank
        if config.num_key_value_heads % tp == 0:
            return ()
        own = config.num_attention_heads // tp
        group = config.num_attention_heads // config.num_key_value_heads
        heads = tuple(query // group for query in range(rank * own, (rank + 1) * own))
        return heads[:1] if tp % config.num_key_value_heads == 0 else heads
