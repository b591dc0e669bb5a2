"""Says how GPT-2 is sharded."""

from paddle import Tensor

from paddle_moe import _checks
from paddle_moe.models.gpt2.model import GPT2MLP, GPT2Attention, GPT2LMHeadModel, GPT2Model
from paddle_moe.moe.policy import Descriptions
from paddle_moe.sharding import (
    ColumnParallelLinear,
    ModulePolicyDescription,
    ParallelDropout,
    Policy,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
    register_policy,
    stages,
)
from paddle_moe.sharding import SubModuleReplacementDescription as Replace


class GPT2Policy(Policy):
    """Shards GPT-2 for tensor and pipeline parallelism.

    Over `tp`, it shards `wte` and the tied head by vocabulary, `c_attn` and `c_fc` by column, and
    both `c_proj` by row. `tp` must divide `n_head`. Only a `GPT2LMHeadModel` can be divided into
    pipeline stages.
    """

    tied: Tensor | None = None

    def preprocess(self) -> None:
        if self.layout.pp > 1 and not isinstance(self.model, GPT2LMHeadModel):
            raise ValueError(
                f"pp={self.layout.pp}, but only a GPT2LMHeadModel is split into stages. Use that, "
                "or pp=1."
            )
        _checks.divides("tp", self.layout.tp, "n_head", self.model.config.n_head)

    def module_policy(self) -> Descriptions:
        tp, config = self.layout.tp, self.model.config
        blocks = [f"h.{index}" for index in range(config.n_layer)]
        elsewhere = stages.of_other_stages(self.layout, ["wte", "wpe"], blocks, ["ln_f"])
        if "wte" in elsewhere:
            elsewhere["wte"] = stages.for_an_end(self.layout, self.tied)
        if tp == 1:
            return {GPT2Model: ModulePolicyDescription(dict(elsewhere))}
        whole_heads = {"granularity": config.n_embd // config.n_head}
        embedding = [Replace("wte", VocabParallelEmbedding), Replace("drop", ParallelDropout)]
        return {
            GPT2Model: ModulePolicyDescription(
                dict(elsewhere), {}, [] if "wte" in elsewhere else embedding
            ),
            GPT2Attention: ModulePolicyDescription(
                attribute_replacement={"num_heads": config.n_head // tp},
                sub_module_replacement=[
                    Replace("c_attn", ColumnParallelLinear, {"parts": 3, **whole_heads}),
                    Replace("c_proj", RowParallelLinear, whole_heads),
                    Replace("attn_dropout", ParallelDropout, {"split": True}),
                    Replace("resid_dropout", ParallelDropout),
                ],
            ),
            GPT2MLP: ModulePolicyDescription(
                sub_module_replacement=[
                    Replace("c_fc", ColumnParallelLinear),
                    Replace("c_proj", RowParallelLinear),
                    Replace("dropout", ParallelDropout),
                ]
            ),
        }


@register_policy(GPT2Model)
class GPT2ModelPolicy(GPT2Policy):
    """Shards a `GPT2Model`, which has no head."""


@register_policy(GPT2LMHeadModel)
class GPT2LMHeadModelPolicy(GPT2Policy):
    """Shards a `GPT2LMHeadModel`, whose head is sharded like `wte` and stays tied to it."""

    def module_policy(self) -> Descriptions:
        descriptions = super().module_policy()
        if stages.stage_of(self.layout)[1]:
            elsewhere = {"lm_head": stages.for_an_end(self.layout, self.tied)}
            descriptions[GPT2LMHeadModel] = ModulePolicyDescription(elsewhere)
        elif self.layout.tp > 1:
            head = [Replace("lm_head", VocabParallelHead)]
            descriptions[GPT2LMHeadModel] = ModulePolicyDescription(sub_module_replacement=head)
        return descriptions

    def preprocess(self) -> None:
        super().preprocess()
        self.tied = stages.tied_weight(self.model.transformer.wte, self.model.lm_head)

    def postprocess(self) -> None:
        stages.tie_ends(self.layout, self.tied)
