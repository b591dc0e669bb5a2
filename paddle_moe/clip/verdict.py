"""What a clip has decided, and the record that it keeps of that."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from paddle import Tensor

from paddle_moe import _warnings, ops
from paddle_moe._paddle.tensors import device_of
from paddle_moe.clip.totals import TotalsFormat
from paddle_moe.comm.late import FIRST_STEPS, Late


class Outcome(NamedTuple):
    """The Verdict of core/clip_rule.h, or the Decision of core/decision.h, on the host."""

    norm: float
    factor: float
    skip: float
    refused: float
    culprit: float
    limit: float = math.inf
    spike: float = 0.0
    threshold: float = 0.0


class Verdict:
    """A step's norm, factor and skip. `tensor` stays on the device, and all else waits for it."""

    def __init__(
        self,
        tensor: Tensor,
        totals: Tensor,
        totals_format: TotalsFormat,
        table: ops.GradientTable,
        name_of_tag: Callable[[int], str | None],
        clip_norm: float,
    ) -> None:
        self.tensor, self.format, self.name_of_tag = tensor, totals_format, name_of_tag
        self.table = table  # which has AdaGC's factors
        self.clip_norm = clip_norm
        self._totals = totals
        self._download = ops.Download(tensor)

    @property
    def outcome(self) -> Outcome:
        return Outcome(*self._download.values())

    @property
    def skip_flag(self) -> Tensor:
        """Whether the step is skipped, as a tensor on the device."""
        return self.tensor[2:3].astype("bool")

    @cached_property
    def totals(self) -> list[float]:
        return ops.Download(self._totals).values()


class SkipLog:
    """Counts and reports skipped steps. A GPU's are looked at a few steps later, or on demand."""

    def __init__(self, nonfinite: str) -> None:
        self.count = 0
        self._nonfinite = nonfinite
        self._unread: Late[tuple[Verdict, Verdict | None, bool]] = Late()
        self._steps = 0

    def add(self, verdict: Verdict, guard: Verdict | None, has_other_ranks: bool) -> None:
        self._steps, device = self._steps + 1, device_of(verdict.tensor)
        at_once = self._nonfinite == "raise" or (has_other_ranks and self._steps <= FIRST_STEPS)
        for each in self._unread.put((verdict, guard, has_other_ranks), device, at_once):
            self._report(*each)

    def catch_up(self) -> None:
        for each in self._unread.due():
            self._report(*each)

    def _report(self, verdict: Verdict, guard: Verdict | None, has_other_ranks: bool) -> None:
        if guard is not None and not math.isfinite(guard.outcome.norm):
            verdict = guard  # which has seen every group
        outcome = verdict.outcome
        if outcome.refused:
            raise RuntimeError(
                "Another rank refused its gradients, so this step was not taken. See its error."
            )
        if outcome.spike:
            return self._note(
                f"The gradient norm of {outcome.spike:.6g} is a spike, above the threshold of "
                f"{outcome.threshold:.6g}"
            )
        if math.isfinite(outcome.norm) or self._nonfinite == "propagate":
            return None
        if (name := verdict.name_of_tag(int(outcome.culprit))) is not None:
            cause = f"The gradient of parameter '{name}' is not finite"
        elif has_other_ranks:
            cause = "A gradient on another rank is not finite"
        else:
            cause = "The gradient norm is not finite in float64"
        if self._nonfinite == "raise":
            raise FloatingPointError(f"{cause}. Nothing was changed; nonfinite='skip' would go on.")
        return self._note(cause)

    def _note(self, cause: str) -> None:
        self.count += 1
        _warnings.warn(f"{cause}: step skipped ({self.count} so far).", RuntimeWarning)
