"""Implements the forward pass, training step and evaluation that all language models share."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from paddle_moe._paddle.patches import before_wrapping_layers
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import cast, widened
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout
from paddle_moe.models import adapters, pipeline
from paddle_moe.models.batches import TokenBatch
from paddle_moe.models.output import (
    NO_ROUTER_LOGITS,
    CausalLMOutput,
    StepResult,
    moe_layers,
    output_of,
    summed_loss,
    whole_logits,
)
from paddle_moe.models.steps import BackwardOptions, MicroBatchRunner
from paddle_moe.sharding.embedding import require_in_vocabulary
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.layers import IGNORED_LABEL, AttributeKeepingLayer, VocabParallelHead
from paddle_moe.sharding.stages import is_here, rank_of_stage

Batches = Iterable[Mapping[str, Tensor]]


class LanguageModel(AttributeKeepingLayer):
    """The base of GPT-2 and the decoder. A subclass also sets `config` and `lm_head`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        before_wrapping_layers(_lend_methods)

    @property
    def blocks(self) -> nn.LayerList:
        raise NotImplementedError

    @property
    def hidden_size(self) -> int:
        raise NotImplementedError

    def batch_of(self, *tensors: Tensor | None, **named: Tensor) -> TokenBatch:
        raise NotImplementedError

    def hidden_states(self, batch: TokenBatch, x: Tensor | None) -> Tensor:
        """Runs this stage up to the head, on what the stage before has sent."""
        raise NotImplementedError

    def logits_of(self, hidden_states: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        return_logits: bool = True,
        output_router_logits: bool = False,
    ) -> CausalLMOutput:
        """Runs the model on one batch. All ranks must call a sharded model together.

        For gradient accumulation or evaluation, use `forward_backward` or `evaluate`.

        - Several documents may share a row. A new one starts where `position_ids` do not increase,
          or where the mask's number changes, as in 1 1 1 2 2 0. Padding starts none. No token
          attends to another document, or is predicted from one.
        - On a sharded model with gradients on, `loss` is weighted so that its average over `dp` is
          the mean over all labelled tokens. Under `no_grad` it is this rank's mean, and in eval
          mode a model that is only data parallel then does not communicate.
        - In a pipeline, a call works only under `no_grad`. Every stage gets the logits and the
          loss, and the router statistics of its own layers.
        - `paddle.jit.to_static` gives the same gradients, sharded or not, and with gradient
          accumulation. It does not run with `full_graph=True`.

        Args:
            input_ids: The tokens, `[batch, length]`.
            attention_mask: 0 for padding. Other numbers may tell packed documents apart.
            labels: They are shifted inside the model, and -100 is ignored.
            position_ids: Restart them at 0 for each packed document. A batch that is padded on the
                left needs them too.
            return_logits: False saves gathering the logits from the `tp` ranks.
            output_router_logits: Must be false, since `loss` never includes the routers' losses.
                `forward_backward` adds those.

        Returns:
            A `CausalLMOutput`.

        Raises:
            ValueError: The shapes do not match, or an id or a label is outside the vocabulary. On a
                GPU with gradients on, only the first call checks the vocabulary at once. Later
                calls raise four calls late, so that no step waits for the device. An unsharded
                model stops sooner, in Paddle's own kernel.
            RuntimeError: Gradients are recorded under pipeline parallelism.
        """
        if output_router_logits:
            raise ValueError(NO_ROUTER_LOGITS)
        adapters.require_fit(self)
        batch, layout = (
            self.batch_of(input_ids, attention_mask, labels, position_ids),
            layout_of(self),
        )
        if layout is None or layout.pp == 1:
            return self._predict(batch, None, return_logits)
        if paddle.is_grad_enabled():
            raise RuntimeError(
                f"With pp={layout.pp}, backward() could not reach the other stages. Train with "
                "model.forward_backward, or call the model under paddle.no_grad()."
            )
        return self._through_stages(batch, layout, return_logits)

    def forward_backward(
        self,
        batches: Batches,
        *,
        optimizer: Any = None,
        scaler: paddle.amp.GradScaler | None = None,
        aux_loss_coef: float | None = None,
        z_loss_coef: float = 0.0,
    ) -> StepResult:
        """Runs forward and backward on a step's micro-batches, with gradient accumulation.

        Every rank must call it, and then `optimizer.step()`. The loss is the sum of three terms:

        - The first is the mean over all labelled tokens of all micro-batches and ranks, so it does
          not depend on how you divide a batch.
        - The second is `aux_loss_coef` times the mean of the micro-batches' load-balancing losses.
          Each of those covers the same-numbered micro-batch of all `dp` ranks together.
        - The third is `z_loss_coef` times the mean of their z-losses.

        A pipeline trains only through this method. It runs on the 1F1B schedule, on NCCL or gloo,
        so a stage keeps the activations of at most `pp` micro-batches. A stage waits up to 30
        minutes for another.

        This method reduces the gradients itself, so it raises inside `DataParallel` and fleet's
        wrappers. Those do pass on `evaluate`, `save_pretrained` and `update_balance`.

        Args:
            batches: This rank's micro-batches, each a dict with `input_ids`, `labels`, and perhaps
                `attention_mask` and `position_ids`. They may differ in shape, and between `dp`
                ranks in number. Ranks with the same `layout.dp_rank` must pass the same ones.
            optimizer: A `DistributedOptimizer` starts to reduce only in the last backward. For
                another, the gradients go through `sync_gradients`. With None, nothing is reduced,
                and a step raises until you have called `sync_gradients`.
            scaler: The `GradScaler` for loss scaling in fp16. Make this call inside `auto_cast`,
                and go on with `scaler.step(optimizer)`.
            aux_loss_coef: By default the config's `router_aux_loss_coef`, or 0.001, times `top_k`.
                That matches transformers, whose loss is `top_k` for an even load where ours is 1.
            z_loss_coef: The weight of the routers' z-loss.

        Returns:
            A `StepResult`, with the losses and token counts of the global batch.

        Raises:
            ValueError: A micro-batch is malformed, or ranks that need the same ones differ.
        """
        return MicroBatchRunner(
            self, batches, BackwardOptions(optimizer, scaler, aux_loss_coef, z_loss_coef)
        ).train()

    def evaluate(self, batches: Batches) -> StepResult:
        """Computes the losses in eval mode, without gradients. Every rank must call it.

        Args:
            batches: This rank's micro-batches, as for `forward_backward`.

        Returns:
            The losses and token counts of the global batch.

        Raises:
            ValueError: A micro-batch is malformed, or ranks that need the same ones differ.
        """
        return MicroBatchRunner(self, batches, None).evaluate()

    def stream_dtype(self) -> Any:
        """The type between two blocks: the largest weight's, since a few small ones may differ."""
        return max(self.blocks.parameters(), key=lambda each: math.prod(each.shape)).dtype

    def links(self) -> pipeline.StageLinks:
        return pipeline.StageLinks(layout_of(self), self.stream_dtype())

    def _predict(self, batch: TokenBatch, x: Tensor | None, return_logits: bool) -> CausalLMOutput:
        head, layout = self.lm_head, layout_of(self)
        output = output_of(self.hidden_states(batch, x), moe_layers(self.blocks))
        logits = self.logits_of(output.last_hidden_state) if is_here(head) else None
        if batch.targets is not None:
            with without_auto_cast():
                is_counted = (batch.targets != IGNORED_LABEL).astype("int64")
                output.tokens = is_counted.sum()
                if not isinstance(head, VocabParallelHead):  # which checks for itself
                    known = batch.targets * is_counted
                    require_in_vocabulary("The labels", known, self.config.vocab_size)
                if logits is not None:
                    output.loss = _mean(
                        summed_loss(head, logits, batch.targets), output.tokens, layout
                    )
        if return_logits and logits is not None:
            output.logits = whole_logits(head, logits)
        return output

    def _through_stages(
        self, batch: TokenBatch, layout: Layout, return_logits: bool
    ) -> CausalLMOutput:
        """The last stage's results, on all of them."""
        links, shape, dtype = self.links(), batch.ids.shape, self.stream_dtype()
        entering = links.receive(pipeline.BEFORE, [*shape, self.hidden_size])
        output = self._predict(batch, entering, return_logits)
        links.send(pipeline.AFTER, output.last_hidden_state)
        links.wait_for_all_stages()
        with without_auto_cast():
            results = {"last_hidden_state": cast(output.last_hidden_state, dtype)}
            if return_logits:
                results["logits"] = paddle.empty([*shape, self.config.vocab_size], dtype)
            if batch.targets is not None:
                results["loss"] = widened(paddle.zeros([], dtype))
            for name, like in results.items():
                own = cast(output.get(name, like), like.dtype).flatten()
                last = collectives.broadcast(
                    own, layout.pp_group, rank_of_stage(layout, layout.pp - 1)
                )
                setattr(output, name, last.reshape(like.shape))
        return output


def _lend_methods(wrapper: nn.Layer, model: object) -> None:
    """DataParallel and fleet's wrappers pass on nothing but `forward`."""
    if isinstance(model, LanguageModel):
        names = filter(partial(hasattr, model), ("evaluate", "save_pretrained", "update_balance"))
        lent = {name: getattr(model, name) for name in names}
        lent["forward_backward"] = _raise_inside_wrapper
        vars(wrapper).update({k: v for k, v in lent.items() if not hasattr(type(wrapper), k)})


def _raise_inside_wrapper(*_: object, **__: object) -> None:
    raise TypeError(
        "forward_backward reduces the gradients itself, and does not run inside DataParallel or "
        "fleet's wrappers. Leave the wrapper out: pass the model through paddle_moe.shard_model, "
        "and call model.forward_backward(batches, optimizer=optimizer)."
    )


def through_blocks(blocks: nn.LayerList, x: Tensor, context: object, recomputes: bool) -> Tensor:
    for block in filter(is_here, blocks):
        if not recomputes or not paddle.is_grad_enabled():
            x = block(x, context)
            continue
        if x.stop_gradient and not all(each.stop_gradient for each in block.parameters()):
            x = x.detach()
            x.stop_gradient = False  # or Paddle would give the block's weights no gradient
        x = block(x, context) if x.stop_gradient else recompute(block, x, context)
    return x


def _mean(total: Tensor, tokens: Tensor, layout: Layout | None) -> Tensor:
    count = tokens.astype(total.dtype)
    if layout is not None and paddle.is_grad_enabled():
        count = collectives.all_reduce(count.reshape([1]), layout.dp_group).sum() / layout.dp
    return total / paddle.where(count > 0, count, paddle.ones_like(count))
