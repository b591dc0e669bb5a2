"""Reads and checks all that a load needs, and only then copies it into the model and optimizer."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.optimizers import (
    ParamGroup,
    ShowsTables,
    add_accumulator,
    forget_state_lists,
    makes_state_late,
    take_pending_state,
)
from paddle_moe._paddle.tensors import adopt, dtype_name
from paddle_moe.checkpoint import manifest, optimizers, random_state, settings, values
from paddle_moe.checkpoint.job import CheckpointJob
from paddle_moe.checkpoint.optimizers import LocalTensor, OptimizerView
from paddle_moe.checkpoint.pieces import PieceReader
from paddle_moe.checkpoint.stateful import Stateful, Tree
from paddle_moe.checkpoint.weights import ON_STAGE, ModelTensor
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import signature
from paddle_moe.layout.spec import spec_of

_HALF = ("float16", "bfloat16")
_THREADS = 2  # one reads while the other checks


class LoadPlan:
    """Carries out one rank's load. All that it does before `finish` can be undone."""

    def __init__(
        self, job: CheckpointJob, content: manifest.Manifest, reader: PieceReader, undo: ExitStack
    ) -> None:
        self._job, self._content, self._reader, self._undo = job, content, reader, undo
        self._path = reader.path
        self._ties = {name: names for names in content["tied"] for name in names}
        self._fields = defaultdict(list)
        for key in reader.tensors:
            owner, _, field = key.rpartition("/")
            self._fields[owner].append(field)
        self._copies: list[tuple[Tensor, NDArray[Any]]] = []
        self._compact_setters: list[Callable[[], None]] = []
        self._random: tuple[random_state.States, random_state.Pattern | None] = {}, None
        self._has_masters = any("master" in fields for fields in self._fields.values())
        self.mismatches: list[str] = []

    def prepare(self, names: set[str]) -> None:
        """Reads and checks all that is to be put. `names` are of the weights on all stages."""
        job, content = self._job, self._content
        self._check_names(names)
        settings.require_same(job.fixed_settings, content["settings"], self._path)
        self.mismatches += settings.changes(job.adjustable_settings, content["adjustable"])
        self._check_schedulers()
        optimizer_views = [each for each in job.optimizer_views if self._has_state_for(each)]
        for weight in job.weights:
            for name in self._saved_names(weight):
                dtype = None if self._is_widened(weight) else dtype_name(weight.tensor)
                self._reader.require_fit(f"model/{name}", weight.shard, dtype)
                self._require_same_order(name, weight)
        with ThreadPoolExecutor(_THREADS) as self._threads:
            try:
                weights = [self._threads.submit(self._read_weight, each) for each in job.weights]
                for view in optimizer_views:
                    self._prepare_optimizer(view)
                pairs = zip(job.weights, weights, strict=True)
                self._copies += [(weight.tensor, read.result()) for weight, read in pairs]
            finally:
                self._threads.shutdown(cancel_futures=True)
        self._states = [(each, self._state_for(each)) for each in job.stateful]
        self._loaded = [each.optimizer for each in optimizer_views]

    def prepare_random_state(self, own_pattern: random_state.Pattern) -> None:
        layout, saved = self._job.layout, self._content["random"]
        if saved and self._job.optimizer_views:
            is_same = self._content["layout"] == signature(layout)
            array = self._reader.whole(random_state.key_of(layout.rank if is_same else 0))
            pattern = {name: own | saved.get(name, {}) for name, own in own_pattern.items()}
            self._random = random_state.from_array(array), None if is_same else pattern

    def put_states(self) -> None:
        """Calls the `set_state_dict`s. A user's may fail, so this can still be undone."""
        for item, state in self._states:
            if state is None:
                continue
            self._undo.callback(item.undoer())
            try:
                item.put(state)
            except Exception as error:
                raise ValueError(
                    f"{item.label} does not take its state from {self._path}: {error!r}."
                ) from error
        saved = self._content["adjustable"]
        for label, scheduler in self._job.schedulers.items():
            if label in self._content["state"]:
                every = self._job.adjustable_settings.items()
                own = {path: each for path, each in every if f"{path}.".startswith(f"{label}.")}
                base = values.plain(saved.get(label, [{}]))[0].get("base_lr")
                settings.recompute_rate(scheduler, bool(settings.changes(own, saved)), base)

    def finish(self) -> None:
        random_state.restore(*self._random, self._job.layout)
        loaded = [each.tensor for each in self._job.weights]
        optimizers.reset_master_weights(loaded, but_in=self._loaded)
        while self._compact_setters:
            self._compact_setters.pop()()
        while self._copies:
            tensor_files.assign(*self._copies.pop())
        for optimizer in self._loaded:
            take_pending_state(optimizer)
            forget_state_lists(optimizer)

    def _saved_names(self, weight: ModelTensor) -> list[str]:
        """A weight's names that have a tensor, or failing that, one that it was tied to."""
        found = []
        for name in weight.names:
            candidates = [name, *self._ties.get(name, []), name.partition(ON_STAGE)[0]]
            found += [each for each in candidates if f"model/{each}" in self._reader.tensors][:1]
        return list(dict.fromkeys(found))

    def _check_names(self, names: set[str]) -> None:
        saved = [key[6:] for key in self._reader.tensors if key.startswith("model/")]
        unexpected = [n for n in saved if names.isdisjoint(self._ties.get(n, [n]))]
        of_stages = [name for name in unexpected if ON_STAGE in name]
        self.mismatches += [f"nothing here takes {name}" for name in of_stages]
        unexpected = [name for name in unexpected if name not in of_stages]
        missing = [each.name for each in self._job.weights if not self._saved_names(each)]
        if problems := _checks.listing(missing=missing, unexpected=sorted(unexpected)):
            raise ValueError(f"{self._path} is of another model. {problems}")
        for weight in self._job.weights:
            tied = self._ties.get(weight.name, [])
            if others := [name for name in tied if name in names and name not in weight.names]:
                self.mismatches.append(
                    f"{' and '.join(sorted([weight.name, others[0]]))} were tied"
                )

    def _require_same_order(self, name: str, weight: ModelTensor) -> None:
        saved = self._content["unknown_orders"].get(name, 0)
        if saved != weight.unknown_order:
            raise ValueError(
                f"'{name}' is sharded by fleet's layers at tp={saved or weight.unknown_order}, and "
                "may hold fused parts in an order that differs at another tp. Load at the tp that "
                f"saved {self._path}, or say how many parts it has with "
                "paddle_moe.sharding.declare_parts, in the job that saves and in this one."
            )

    def _is_widened(self, weight: ModelTensor) -> bool:
        """Whether it is fp32 but was saved in bf16 or fp16, as a router or with a master."""
        saved = self._reader.tensors[f"model/{self._saved_names(weight)[0]}"]["dtype"]
        may_widen = self._has_masters or spec_of(weight.tensor).gate
        return may_widen and dtype_name(weight.tensor) == "float32" and saved in _HALF

    def _read_weight(self, weight: ModelTensor) -> NDArray[Any]:
        first, *others = self._saved_names(weight)
        array = self._reader.read(f"model/{first}", weight.shard, weight.tensor.shape)
        for name in others:
            other = self._reader.read(f"model/{name}", weight.shard, weight.tensor.shape)
            if not np.array_equal(array.reshape(-1).view("u1"), other.reshape(-1).view("u1")):
                raise ValueError(
                    f"'{first}' and '{name}' are tied in the model, but differ in {self._path}, so "
                    "one would be lost. Load into a model that does not tie them."
                )
        if not self._is_widened(weight):
            return array
        masters = (
            f"optimizer/{name}/master" for name in (first, *others, *self._ties.get(first, ()))
        )
        if (key := next((each for each in masters if each in self._reader.tensors), None)) is None:
            return array.astype(np.float32)
        master = self._reader.read(key, weight.shard, weight.tensor.shape)
        # A parameter that was overwritten after the last step wins over its master weight.
        own, rounded = array.astype(np.float32), master.astype(array.dtype).astype(np.float32)
        with np.errstate(invalid="ignore"):  # compact state rounds a tie the other way
            return np.where((own == rounded) | (master - own == rounded - master), master, own)

    def _check_schedulers(self) -> None:
        saved = self._content["schedulers"]
        for label, scheduler in self._job.schedulers.items():
            kind, state = saved.get(label), self._content["state"].get(label, [{"value": {}}])
            # Version 1 did not look for one inside a wrapper.
            is_unseen = self._content["version"] == 1 and len(self._job.optimizer_views) > 1
            if kind is None and (label != "scheduler" or is_unseen):
                continue
            theirs = _nesting(values.decode(state[0]["value"], self._reader.whole))
            if (type(scheduler).__name__, _nesting(scheduler.state_dict())) != (kind, theirs):
                raise ValueError(
                    f"{self._path} has the scheduler {kind}, which this {type(scheduler).__name__} "
                    "does not match. Load with the one that was saved, and change it afterwards."
                )

    def _has_state_for(self, view: OptimizerView) -> bool:
        listed = self._content["optimizers"]
        saved, is_first = listed.get(view.label), view is self._job.optimizer_views[0]
        if saved == view.describe():
            return True
        if is_first and (saved or not listed):
            raise ValueError(
                f"{self._path} has the optimizer {saved}, not {view.describe()}. "
                "Load the weights alone, and then make the optimizer."
            )
        if type(view.optimizer).__module__.startswith("paddle") or any(
            view.state(weight) for weight, _ in view.stepped
        ):
            self.mismatches.append(f"it has no state for {type(view.optimizer).__name__}")
        return False

    def _prepare_optimizer(self, view: OptimizerView) -> None:
        self._undo.callback(view.kept.undoer())
        view.kept.forget_pending()
        waiting: list[tuple[Tensor, bool, Future[Any]]] = []
        for weight, group in view.stepped:
            waiting += self._start_reading(view, weight, group)
            # New tensors hand back any zeros soon, so that the next ones can reuse that memory.
            while len(waiting) > 8 * _THREADS:
                self._take(*waiting.pop(0))
        for each in waiting:
            self._take(*each)

    def _start_reading(
        self, view: OptimizerView, weight: ModelTensor, group: ParamGroup
    ) -> list[tuple[Tensor, bool, Future[Any]]]:
        owners = [f"{view.label}/{name}" for name in self._saved_names(weight)]
        owner = next((each for each in owners if self._fields[each]), None)
        keys = {field: f"{owner}/{field}" for field in self._fields[owner]} if owner else {}
        rule = view.optimizer.rule_state.rule if isinstance(view.optimizer, ShowsTables) else None
        if rule is not None and rule.switches_for(weight.tensor, keys):
            view.kept.drop(weight.tensor)
            rule.switch(weight.tensor)
            self._undo.callback(rule.switch, weight.tensor)
        if owner is None or not view.steps_a_part_of(weight):  # None if it was never stepped
            view.kept.drop(weight.tensor)
            return []
        had = view.state(weight).keys()
        view.kept.create(weight.tensor, group, lazy=bool(keys.keys() - {"master"}))
        if makes_state_late(view.optimizer):
            self._add_accumulators(view, weight, owner)
        state = view.state(weight)
        if "master" in state:  # one that was not saved starts from the weight
            keys.setdefault("master", f"model/{self._saved_names(weight)[0]}")
        elif keys.pop("master", None) and not self._is_widened(weight):
            raise ValueError(
                f"{self._path} has fp32 master weights, which an optimizer without "
                "multi_precision would lose. Make it with multi_precision=True."
            )
        if keys.keys() - {"master"} and state.keys() != keys.keys():
            raise ValueError(
                f"{self._path} has the state {sorted(keys)} for '{weight.name}', but this "
                f"{type(view.optimizer).__name__} keeps {sorted(state)}. Load the weights "
                f"alone, and then make the optimizer.{rule.load_advice if rule else ''}"
            )
        reads = []
        for field, key in keys.items():
            held = state[field]
            self._reader.require_fit(key, held.shard, None)
            reads.append(
                (
                    held.tensor,
                    field not in had and not view.kept.gives_views,
                    self._threads.submit(
                        self._read, key, held, self._beta_ratio(view, weight, field)
                    ),
                )
            )
        return reads

    def _beta_ratio(self, view: OptimizerView, weight: ModelTensor, field: str) -> float:
        """A beta's power is stored with the next step's factor, which must be this job's beta."""
        if (name := field.removesuffix("_pow_acc")) == field:
            return 1
        names = (weight.name.partition(ON_STAGE)[0], *self._saved_names(weight))
        labels = [f"{view.label} of {each}" for each in names]
        found: list[Any] = next(filter(None, map(self._content["adjustable"].get, labels)), [{}])
        saved = found[0]
        old, new = (
            values.plain(e.get(name)) for e in (saved, self._job.adjustable_settings[labels[0]])
        )
        return new / old if old and new is not None else 1

    def _read(
        self, key: str, held: LocalTensor, factor: float
    ) -> NDArray[Any] | Callable[[], None]:
        parts = [self._reader.read(key, *part) for part in held.parts()]
        array = parts[0] if held.span is None else np.concatenate([each.ravel() for each in parts])
        if factor != 1:
            array = np.asarray(array.astype(np.float64) * factor)
        if held.compact is not None:
            return held.compact.taker(array.astype(np.float32, copy=False))
        return array.astype(tensor_files.dtype_of(held.tensor), copy=False)

    def _add_accumulators(self, view: OptimizerView, weight: ModelTensor, owner: str) -> None:
        """Makes accumulators for an optimizer that would wait until it first uses them."""
        for field in sorted(set(self._fields[owner]) - {"master"}):
            entry = self._reader.tensors[f"{owner}/{field}"]
            shape = None if tuple(entry["shape"]) == weight.shard.whole_shape else entry["shape"]
            add_accumulator(view.optimizer, field, weight.tensor, entry["dtype"], shape)

    def _take(self, tensor: Tensor, is_new: bool, read: Future[Any]) -> None:
        if callable(array := read.result()):
            self._compact_setters.append(array)
        elif is_new and array.ndim:
            adopt(tensor, tensor_files.for_paddle(array))
        else:
            self._copies.append((tensor, array))

    def _state_for(self, item: Stateful) -> Tree | None:
        before = item.get()
        if not (variants := self._content["state"].get(item.label)):
            if before and not item.is_optional:
                self.mismatches.append(f"it has no state for {item.label}")
            return None
        decoded = (values.decode(each["value"], self._reader.whole) for each in variants)
        if (state := item.merge(decoded)) is not None:
            self.mismatches += item.mismatches(state)
            return state
        own = [each for each in variants if self._job.layout.rank in each["ranks"]]
        if len(variants) > 1 and not (
            own and self._content["layout"] == signature(self._job.layout)
        ):
            if not item.may_differ:
                raise ValueError(
                    f"The state of {item.label} differs between the ranks that saved "
                    f"{self._path}, so it loads only on their layout: {self._content['layout']}."
                )
            self.mismatches.append(f"the state of {item.label} differed between ranks")
            own = []
        state = values.decode((own or variants)[0]["value"], self._reader.whole)
        self.mismatches += item.mismatches(state)
        _require_same_shapes(state, before, f"{item.label} in {self._path}")
        return state


def _nesting(state: Tree) -> Tree:
    """Which schedulers lie inside a scheduler, by their state."""
    inner = state.get("LinearWarmup_LR")
    return {"inner": _nesting(inner)} if isinstance(inner, dict) else {}


def _require_same_shapes(saved: Any, own: Any, where: str) -> None:
    if isinstance(saved, Tensor) and isinstance(own, Tensor) and saved.shape != own.shape:
        raise ValueError(
            f"A tensor of {where} has the shape {list(saved.shape)}, and here {list(own.shape)}. "
            "To shard it like a weight, keep it as a parameter, a buffer or an accumulator."
        )
    if isinstance(saved, Mapping) and isinstance(own, Mapping):
        for key in saved.keys() & own.keys():
            _require_same_shapes(saved[key], own[key], where)
    elif isinstance(saved, list | tuple) and isinstance(own, list | tuple):
        for pair in zip(saved, own, strict=False):
            _require_same_shapes(*pair, where)
