"""A reduction, apart from its sums, which `sync_gradients` packs and flat buffers do not."""

from weakref import WeakKeyDictionary

from paddle_moe import _warnings
from paddle_moe.layout.layout import Layout
from paddle_moe.reduce import buckets, copies, first_sync, reductions
from paddle_moe.reduce.plan import Plan

_warned_of: WeakKeyDictionary[Layout, set[str]] = WeakKeyDictionary()


class Reducer:
    steps_weights = False

    def __init__(self, plan: Plan) -> None:
        self.plan, self.ledger = plan, reductions.Ledger(plan)
        self._means = [copies.Mean(batch, plan) for batch in plan.copies]
        self._ties = buckets.Sum(plan.tied, plan.parameters, 1)
        self._doubts = list(plan.doubts)

    def before_sums(self) -> None:
        if self.plan.layout not in _warned_of:
            _warned_of[self.plan.layout] = set()
            self._doubts += first_sync.doubts(self.plan, self.steps_weights)
        self._doubts += self.ledger.open()[:1]

    def after_sums(self, device: int) -> None:
        for each in self._means:
            self._doubts += each.run(device)
        self._ties.run(device)

    def warn(self) -> None:
        """To be called last, so that a warning that is an error leaves no rank waiting."""
        doubts, self._doubts = self._doubts, []
        warned = _warned_of.setdefault(self.plan.layout, set())
        for doubt in doubts:
            if doubt not in warned:
                warned.add(doubt)
                _warnings.warn(doubt)
