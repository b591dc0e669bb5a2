"""Runs a language model over a step's micro-batches, with gradient accumulation and pipelining."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.optimizers import optimizers_inside
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import cast, has_forward_hooks
from paddle_moe.comm import collectives
from paddle_moe.interop.paddle_optimizers import ReducesGradients
from paddle_moe.layout.spec import spec_of
from paddle_moe.models import adapters, pipeline
from paddle_moe.models.batches import (
    RankReport,
    TokenBatch,
    agree_on_batches,
    checksum,
    counted_tokens,
    filler_batch,
    read_micro_batches,
)
from paddle_moe.models.output import StepResult, moe_layers, summed_loss
from paddle_moe.moe.balance import collecting_stats
from paddle_moe.reduce import grad_hooks
from paddle_moe.reduce.reducer import sync_gradients
from paddle_moe.sharding.embedding import checked_already
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.stages import is_here, stage_of

_USUAL_COEFFICIENT = 0.001  # transformers' router_aux_loss_coef, in every family


class BackwardOptions(NamedTuple):
    """Holds the keyword arguments of `forward_backward`."""

    optimizer: Any
    scaler: Any
    aux_loss_coef: float | None
    z_loss_coef: float


class MicroBatchRunner:
    """Trains on or evaluates one step's micro-batches. If one rank's are invalid, all raise."""

    def __init__(self, model: Any, given: Any, training: BackwardOptions | None) -> None:
        self._model, self._layout = model, layout_of(model)
        self._sparse, self._training = moe_layers(model.blocks), training
        self._batches: list[TokenBatch] = []
        self._links = model.links()
        report: RankReport | Exception
        try:
            report = self._read(given)
        except Exception as error:
            report = error
        self._links.wait_for_all_stages()  # one of which may have a slow data loader
        self._stages = agree_on_batches(report, self._layout)
        self._count = self._stages[0].batches
        fillers = range(self._count - len(self._batches))
        self._batches += [filler_batch(model.batch_of) for _ in fillers]
        vocab_size = model.config.vocab_size
        with paddle.set_grad_enabled(training is not None):  # or the checks are read at once
            self._tokens = counted_tokens(self._batches, vocab_size, self._layout)
        self._shapes = [[*each.ids.shape, model.hidden_size] for each in self._batches]
        self._waiting, self._batches = deque(self._batches), []  # so each is freed in its turn
        self._moe_layers = sum(each.moe_layers for each in self._stages)
        self._z_layers = sum(each.z_layers for each in self._stages)
        self._sums: list[Tensor] = []  # the loss, aux_loss and z_loss of each micro-batch
        self._loads: Tensor | None = None

    def train(self) -> StepResult:
        optimizer = self._training and self._training.optimizer
        with without_auto_cast():
            dp = 1 if self._layout is None else self._layout.dp  # which the reduction divides by
            self._weight = dp / self._tokens.clip(min=1).astype("float64")
        for weight in self._model.lm_head.parameters():
            if self._layout is not None and spec_of(weight).is_tied:
                grad_hooks.expect_reduction(weight, self._layout, is_due=True)
        z_loss = _overriding(self._sparse if self._z_coefficient else [], "records_z_loss", True)
        with paddle.enable_grad(), z_loss, checked_already():
            pipeline.run(self._links, self._shapes, self._forward_with_loss, self._backward)
        self._links.wait_for_all_stages()
        grad_hooks.are_local |= dp > 1 and optimizer is None
        if optimizer is not None and self._layout is not None and self._reducer is None:
            sync_gradients(self._model.parameters(), self._layout)
        return self._result()

    @paddle.no_grad()
    def evaluate(self) -> StepResult:
        in_eval_mode = _overriding(self._model.sublayers(include_self=True), "training", False)
        with in_eval_mode, collecting_stats(), checked_already():
            for shape in self._shapes:
                output, *_ = self._forward(self._links.receive(pipeline.BEFORE, shape))
                self._links.send(pipeline.AFTER, output)
        self._links.wait_for_all_stages()
        return self._result()

    def _read(self, given: Any) -> RankReport:
        model, sparse, settings = self._model, self._sparse, None
        own = next(each for each in type(model).__mro__ if "forward" in vars(each))
        is_replaced = isinstance(vars(model).get("forward"), FunctionType | MethodType | partial)
        if not own.__module__.startswith("paddle_moe.") or is_replaced or has_forward_hooks(model):
            raise TypeError(
                f"This {type(model).__name__} has a forward or hooks of its own, which a step over "
                "micro-batches would not run. Put those on its layers, or call the model itself."
            )
        adapters.require_fit(model)
        self._aux_coefficient = self._z_coefficient = 0.0
        if self._training is not None:
            settings = self._read_training(self._training)
        self._batches = read_micro_batches(given, model.batch_of)
        return RankReport(
            batches=len(self._batches),
            shapes=checksum([list(each.ids.shape) for each in self._batches]),
            settings=checksum((settings, str(model.stream_dtype()))),
            moe_layers=len(sparse),
            z_layers=sum(each.records_z_loss or self._z_coefficient > 0 for each in sparse),
            experts=max((each.num_experts for each in sparse), default=0),
            tie=max(
                (1 + p.stop_gradient for p in model.lm_head.parameters() if spec_of(p).is_tied),
                default=0,
            ),
        )

    def _read_training(self, training: BackwardOptions) -> tuple[object, ...]:
        """Returns what all ranks must have alike."""
        optimizer, scaler, aux, z = training
        if self._layout is None and paddle.distributed.get_world_size() > 1:
            raise ValueError(
                "The model has no layout, so it cannot count the tokens of the other ranks. Make "
                "it with layout=paddle_moe.Layout(...), or pass it through shard_model."
            )
        if optimizer is not None and not hasattr(optimizer, "clear_grad"):
            raise TypeError(f"optimizer must be an optimizer, not {type(optimizer).__name__}.")
        _checks.instance("scaler", scaler, paddle.amp.AmpScaler | None, "a GradScaler")
        self._z_coefficient = _checks.non_negative("z_loss_coef", z)
        if aux is None:
            usual = self._model.config.other.get("router_aux_loss_coef", _USUAL_COEFFICIENT)
            top_k = max((each.top_k for each in self._sparse), default=0)
            self._aux_coefficient = _checks.non_negative("router_aux_loss_coef", usual or 0) * top_k
        else:
            aux = self._aux_coefficient = _checks.non_negative("aux_loss_coef", aux)
        inside = optimizers_inside(optimizer)
        self._reducer = next((each for each in inside if isinstance(each, ReducesGradients)), None)
        return (
            optimizer is not None and self._reducer is None,
            scaler is None,
            aux,
            self._z_coefficient,
        )

    def _forward(self, x: Tensor | None) -> tuple[Tensor, Tensor]:
        """The stage's output, and the sums of its tokens' losses, its aux_loss and its z_loss."""
        model, batch, sparse = self._model, self._waiting.popleft(), self._sparse
        output, losses = model.hidden_states(batch, x), []
        if is_here(model.lm_head):
            losses.append(summed_loss(model.lm_head, model.logits_of(output), batch.targets))
        z_losses = [each.z_loss for each in sparse if each.records_z_loss]
        with without_auto_cast():
            sums = paddle.stack(list(map(_total, (losses, [e.aux_loss for e in sparse], z_losses))))
            self._sums.append(sums.detach())
            if sparse:
                width = max(each.experts for each in self._stages)
                loads = paddle.stack(
                    [collectives.padded(e.tokens_per_expert, width) for e in sparse]
                )
                self._loads = loads if self._loads is None else self._loads + loads
        return output, sums

    def _forward_with_loss(self, x: Tensor | None) -> tuple[Tensor, Tensor]:
        output, sums = self._forward(x)
        with without_auto_cast():
            of_tokens, aux, z = paddle.unbind(sums)
            loss = of_tokens * self._weight
            if self._aux_coefficient and self._moe_layers:
                loss = loss + aux * (self._aux_coefficient / self._count / self._moe_layers)
            if self._z_coefficient and self._z_layers:
                loss = loss + z * (self._z_coefficient / self._count / self._z_layers)
            loss = loss.astype("float32" if output.element_size() < 8 else "float64")
            scaler = self._training and self._training.scaler
            return output, loss if scaler is None else scaler.scale(loss).sum()

    @without_auto_cast()
    def _backward(
        self, output: Tensor, gradient: Tensor | None, loss: Tensor, is_last: bool
    ) -> None:
        roots = [] if loss.stop_gradient else [(loss, paddle.ones_like(loss))]
        if gradient is not None and not output.stop_gradient:
            roots.append((output, cast(gradient, output.dtype)))
        with nullcontext() if is_last or self._reducer is None else self._reducer.no_sync():
            if roots:
                paddle.autograd.backward(*map(list, zip(*roots, strict=True)))

    @without_auto_cast()
    def _result(self) -> StepResult:
        """Sums the losses and counts in one all-reduce, with one rank for each set of replicas."""
        layout, width = self._layout, max(each.experts for each in self._stages)
        before = sum(each.moe_layers for each in self._stages[: stage_of(layout)[0]])
        own, sums = (
            paddle.zeros([3 + self._moe_layers * width], "float64"),
            paddle.add_n(self._sums),
        )
        if layout is None or layout.tp_rank == 0:
            shared = 3 if layout is None or layout.dp_rank == 0 else 1
            own[:shared] = sums[:shared]
            if self._loads is not None and shared == 3:
                start, loads = 3 + before * width, self._loads.flatten().astype("float64")
                own[start : start + loads.shape[0]] = loads
        every = own if layout is None else collectives.all_reduce(own, layout.world)
        dtype = "float64" if self._model.stream_dtype() == paddle.float64 else "float32"

        def mean(at: int, layers: int) -> Tensor | None:
            return (every[at] / (layers * self._count)).astype(dtype) if layers else None

        return StepResult(
            (every[0] / self._tokens.clip(min=1).astype("float64")).astype(dtype),
            self._tokens,
            mean(1, self._moe_layers),
            mean(2, self._z_layers),
            every[3:].reshape([-1, width]).astype("int64") if width else None,
        )


@contextmanager
def _overriding(layers: list[Any], name: str, value: bool) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in layers:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)
        yield


def _total(losses: list[Tensor]) -> Tensor:
    if not losses:
        return paddle.zeros([], "float64")
    return (losses[0] if len(losses) == 1 else paddle.stack(losses).sum()).astype("float64")
