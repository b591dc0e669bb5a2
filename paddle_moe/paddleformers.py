"""Puts our gradient clipping, fused optimizers and Muon into PaddleFormers' trainer.

This package neither imports nor patches PaddleFormers.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from paddle_moe import _checks, _warnings
from paddle_moe._paddle.callers import PADDLEFORMERS
from paddle_moe._paddle.fleet import clip_inside
from paddle_moe._paddle.optimizers import (
    has_accumulators,
    innermost,
    optimizers_inside,
    option_of,
    param_groups,
    set_option,
    stepped_parameters,
)
from paddle_moe._paddle.tensors import HALF_TYPES
from paddle_moe.clip import ClipGradByGlobalNorm
from paddle_moe.clip.base import behind
from paddle_moe.comm import collectives, process_groups
from paddle_moe.interop import group_clips, paddle_reducers
from paddle_moe.layout import muon_rules
from paddle_moe.layout.names import remember_names
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.drop_ins import fuse_in_place, turn_into_muon
from paddle_moe.optimizer.muon.optimizer import Muon
from paddle_moe.sharding.shards import declare_parts

__all__ = ["TrainerMixin"]
_Trainer: Any = object  # for mypy: the class that follows the mixin may have any method
_ARGUMENTS = {
    **{name: name for name in ("muon_version", "muon_extra_scale_factor", "muon_exclude_patterns")},
    **{name: f"muon_{name}" for name in ("momentum", "ns_steps", "ns_coeff_type", "ns_coeffs")},
}
_MODES = ("split_head", "split_qkv", "fused_qkv")
_APART = re.compile(r"[qkv]_proj|(q|kv)_b_proj")
_QKV = re.compile(r"qkv|query_key_value|c_attn|W_pack")
_GATE_AND_UP = re.compile(r"gate_up|up_gate")


class TrainerMixin(_Trainer):
    """Makes PaddleFormers' trainer use our gradient clipping and fused optimizer.

    Write `class OurTrainer(TrainerMixin, Trainer): pass`, with the trainer, a subclass of it, or
    PaddleFleet's copy. The trainer makes its optimizer as usual, and the mixin changes that same
    object, so every training argument keeps its meaning.

    - Paddle's `AdamW`, `Adam` and `SGD` are fused. Another optimizer, as for `optim="adamw_mini"`
      or `tensorwise_offload_optimizer`, stays as it is, and gets our clip.
    - Paddle's global-norm clip, and its or ERNIE's MoE clip, become ours, with the same max norm
      and `moe_group`. Any other clip stays, and so does ERNIE's with `local_clip`.
    - A trainer with no clip, as with `max_grad_norm=0`, gets one that only measures the norm and
      skips non-finite steps. The learning rate schedule moves on at a skipped step.
    - Wherever the trainer logs a norm, it is ours. That is `global_norm` under hybrid parallelism,
      and ERNIE's `log_global_grad_norm` and `stat`.
    - Under plain data parallelism, experts with `no_sync` are taken to differ on every rank.
    - A model that comes in bf16 or fp16 gets fp32 master weights under AMP level O1 too, if the
      trainer makes the optimizer.
    - If the clip has adaptive rules or a changed `clip_norm`, each rank adds a small file with its
      state to a checkpoint. The rules' state loads only at the same parallel degrees.
    - Under sharding `stage2` or `stage3`, the mixin changes nothing, and warns. If one of the
      options below is set, it raises an error.

    Attributes:
        clip_options: Keyword arguments for the clip. Its max norm is the trainer's.
        compact_state: Whether the trainer's Adam, AdamW or Muon keeps compact state.
        use_muon: Whether the trainer's AdamW becomes Muon, with the trainer's `muon_*` arguments.
            The mixin declares the parts of PaddleFormers' fused weights. `optim="muon"` does the
            same if you have called `fleet.init` yourself. Otherwise Paddle 3.3 fails inside
            `TrainingArguments`, before the mixin can act.
        global_norm_clip: Our clip, once the trainer has made its optimizer.

    Raises:
        TypeError: The mixin comes after the trainer among the bases.
        ValueError: One of these attributes would have no effect with the trainer's arguments.
    """

    clip_options: Mapping[str, Any] = MappingProxyType({})
    compact_state = use_muon = False
    global_norm_clip: ClipGradByGlobalNorm | None = None
    args: Any
    model: Any
    optimizer: Any
    state: Any
    _has_warned = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            if hasattr(base, "train") and not issubclass(base, TrainerMixin):
                raise TypeError(
                    f"TrainerMixin has no effect behind {base.__name__}. Write "
                    f"class {cls.__name__}(TrainerMixin, {base.__name__})."
                )

    # A subclass may override any of these three, and go on changing the optimizer after one.
    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        create, is_new = super().create_optimizer, self.optimizer is None
        asked = self.args.optim
        if getattr(asked, "value", asked) == "muon":  # it would import a class that Paddle lacks
            self.args.optim, self.use_muon = type(asked)("adamw"), True
        try:
            made = create(*arguments, **options)
        finally:
            self.args.optim = asked
        if is_new and create.__module__.startswith(PADDLEFORMERS):
            self._enable_master_weights()
        self._adopt(is_finished=False)
        return made

    def create_optimizer_and_scheduler(self, *arguments: Any, **options: Any) -> Any:
        made = super().create_optimizer_and_scheduler(*arguments, **options)
        self._adopt(is_finished=False)
        return made

    def _wrap_model(self, *arguments: Any, **options: Any) -> Any:
        paddle_reducers.mark_ties(self.model)
        paddle_reducers.keep_gradients_in_reach(self.model.parameters())
        self._adopt(is_finished=True)
        return super()._wrap_model(*arguments, **options)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> Any:
        saved, clip = super()._save_checkpoint(*arguments, **options), self.global_norm_clip
        if clip is not None and clip.state_dict().keys() != {"skipped_steps"}:
            file = self._state_file(
                Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            )
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(clip.state_dict()))
        return saved

    def _load_scheduler(self, checkpoint: Any) -> Any:
        if checkpoint and (clip := self.global_norm_clip) is not None:
            file, world = self._state_file(Path(checkpoint)), process_groups.world()
            if all(collectives.all_gather_json(file.exists(), world)):
                with collectives.failing_together(world):
                    clip.set_state_dict(json.loads(file.read_bytes()))
            else:
                self._load_at_other_degrees(clip, Path(checkpoint))
        return super()._load_scheduler(checkpoint)

    def _load_at_other_degrees(self, clip: ClipGradByGlobalNorm, folder: Path) -> None:
        """Takes a `clip_norm` that the run had set, which is the same on all ranks."""
        if clip.adaptive:
            self._warn_once(
                f"{folder} has no state of adaptive rules for these parallel degrees, so they "
                "start anew."
            )
        states = (json.loads(each.read_bytes()) for each in folder.glob("paddle_moe_clip-*.json"))
        own = next((each.get("clip_norm") for each in states), None)
        if saved := next(filter(None, collectives.all_gather_json(own, process_groups.world())), 0):
            clip.set_state_dict(clip.state_dict() | {"clip_norm": saved})

    def _state_file(self, folder: Path) -> Path:
        kinds = ("tensor_model", "pipeline_model", "expert_model", "sharding")
        degrees = (max(getattr(self.args, f"{kind}_parallel_size"), 1) for kind in kinds)
        layout = "-".join(map(str, (dist.get_world_size(), *degrees)))
        return folder / f"paddle_moe_clip-{layout}.{dist.get_rank()}.json"

    def _enable_master_weights(self) -> None:
        """The trainer asks for them only under O2, though a model may come in bf16 or fp16."""
        inner = innermost(self.optimizer)
        stepped = (parameter for parameter, _ in stepped_parameters(inner))
        if any(each.dtype in HALF_TYPES for each in stepped):
            set_option(inner, "multi_precision", True)

    def _adopt(self, is_finished: bool) -> None:
        if (outer := self.optimizer) is None:
            return None
        stages = {getattr(each, "value", each) for each in self.args.sharding or ()}
        if stages & {"stage2", "stage3"} and not self.args.enable_auto_parallel:
            if self.clip_options or self.compact_state or self.use_muon:
                raise ValueError(
                    "Under sharding stage2 and stage3 our clip does not know how the gradients are "
                    "divided, so use_muon, compact_state and clip_options would have no effect. "
                    "Use stage1."
                )
            return self._warn_once(
                "Under sharding stage2 and stage3, TrainerMixin leaves Paddle's clip and optimizer "
                "in place, since ours do not know how those divide the gradients. Use stage1."
            )
        for each in optimizers_inside(outer):
            if isinstance(each, paddle.optimizer.Optimizer) and has_accumulators(each):
                self._exchange_clips(each, is_finished)
                if _checks.flag("use_muon", self.use_muon) and not isinstance(each, Muon):
                    self._turn_into_muon(each)
                # The trainer offloads by patching Paddle's own update.
                if not self.args.tensorwise_offload_optimizer:
                    fuse_in_place(each, _checks.flag("compact_state", self.compact_state))
                if self.compact_state and not option_of(each, {}, "compact_state"):
                    raise ValueError(
                        f"compact_state would have no effect on this {type(each).__name__}. It "
                        "needs Paddle's AdamW or Adam, without tensorwise_offload_optimizer, or "
                        "ours with compact_state=True."
                    )
        return None

    def _turn_into_muon(self, optimizer: Any) -> None:
        if self.args.tensorwise_offload_optimizer or self.args.enable_auto_parallel:
            raise ValueError(
                "Muon works neither with tensorwise_offload_optimizer nor with auto-parallel. Turn "
                "that off, or use AdamW."
            )
        is_compact = _checks.flag("compact_state", self.compact_state)
        turn_into_muon(optimizer, muon_options(self.model, self.args), is_compact)

    def _exchange_clips(self, optimizer: Any, is_finished: bool) -> None:
        groups = param_groups(optimizer)
        given = [option_of(optimizer, group, "grad_clip") for group in ({}, *groups)]
        given = [clip_inside(behind(each)) for each in given]
        needs_one = is_finished and all(each is None for each in given)
        ours = {
            id(old): self._clip_for(old, optimizer)
            for old in {id(each): each for each in given}.values()
            if needs_one or _clips_by_global_norm(old)
        }
        for old in given:  # whoever has kept it can set its clip_norm, and read its stat
            if old is not None and (new := ours.get(id(old), old)) is not old:
                old.__class__, old.__dict__ = type(new), vars(new)
                ours[id(old)] = old
        if id(given[0]) in ours:
            set_option(optimizer, "grad_clip", ours[id(given[0])])
        for group, old in zip(groups, given[1:], strict=True):
            if id(old) in ours:
                group["grad_clip"] = ours[id(old)]
        group_clips.attach_all(groups)

        own = (each for each in (*ours.values(), *given) if isinstance(each, ClipGradByGlobalNorm))
        is_known = self.global_norm_clip is not None and self.global_norm_clip in given
        self.global_norm_clip = next(own, None)
        if not ours and not is_known and any(given) and self.clip_options:
            raise ValueError(
                "clip_options would have no effect, since TrainerMixin exchanges only Paddle's "
                "global-norm clips, and the optimizer has another. Give it "
                "paddle.nn.ClipGradByGlobalNorm, or leave out clip_options."
            )

    def _clip_for(self, old: Any, optimizer: Any) -> ClipGradByGlobalNorm:
        """Our clip in place of `old`. With no max norm it only measures, and skips bad steps."""
        _checks.instance("clip_options", self.clip_options, Mapping, "a dict")
        options = dict(self.clip_options)
        if "clip_norm" in options:
            raise ValueError("clip_options has clip_norm. Set the trainer's max_grad_norm instead.")
        if options.get("layout") is None and options.get("moe_group") is None:
            options = self._expert_options(old, optimizer) | {
                name: value for name, value in options.items() if value is not None
            }
        limit = getattr(old, "clip_norm", 0)
        return ClipGradByGlobalNorm(limit if limit > 0 else math.inf, **options)

    def _expert_options(self, old: Any, optimizer: Any) -> dict[str, Any]:
        if (group := getattr(old, "moe_group", None)) is not None and group.nranks > 1:
            return {"moe_group": group, "is_expert_param_func": old.is_expert_param_func}
        is_data_parallel = dist.get_world_size() > 1 and not (
            self.args.use_hybrid_parallel or self.args.enable_auto_parallel
        )
        stepped = (parameter for parameter, _ in stepped_parameters(optimizer))
        if is_data_parallel and any(map(_is_unsynced, stepped)):
            return {"moe_group": process_groups.world(), "is_expert_param_func": _is_unsynced}
        return {}

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warnings.warn(message)


def _is_unsynced(parameter: Any) -> bool:
    return spec_of(parameter).no_sync


def _clips_by_global_norm(clip: Any) -> bool:
    """Whether it is one of Paddle's two or ERNIE's. A subclass may do anything, so it is not."""
    if isinstance(clip, ClipGradByGlobalNorm) or getattr(clip, "local_clip", False):
        return False
    is_moe_clip = type(clip).__name__ == "ClipGradForMOEByGlobalNorm"
    return is_moe_clip or type(clip) is paddle.nn.ClipGradByGlobalNorm


def muon_options(model: nn.Layer, args: Any) -> dict[str, Any]:
    """Declares the parts of the weights that have none declared, and returns Muon's arguments."""
    if (mode := args.muon_qkv_update_mode) not in _MODES:
        raise ValueError(f"muon_qkv_update_mode is {mode!r}. Use one of {', '.join(_MODES)}.")
    remember_names(model)
    options = {ours: getattr(args, theirs) for ours, theirs in _ARGUMENTS.items()}
    for layer in model.sublayers(include_self=True):
        own = dict(layer.named_parameters(include_sublayers=False))
        own |= {name: getattr(each, "weight", None) for name, each in layer.named_children()}
        for name, weight in own.items():
            if not isinstance(weight, Tensor) or weight.stop_gradient or spec_of(weight).parts:
                continue
            if muon_rules.takes_muon(weight, options["muon_exclude_patterns"] or ()):
                _declare(layer, name, weight, mode, args.muon_ffn_split)
    # The default asks for heads, where no attention is trained too.
    trained = (spec_of(each).parts for each in model.parameters() if not each.stop_gradient)
    has_heads = any(parts and parts.head_size for parts in trained)
    by_head = mode == "split_head" and has_heads
    return options | {"muon_qkv_update_mode": "split_head" if by_head else "split_qkv"}


def _is_paddleformers(kind: type) -> bool:
    """PaddleFleet's own layers fuse their weights in other ways, which depend on their config."""
    module = kind.__module__
    return module.startswith(PADDLEFORMERS) and not module.startswith("paddlefleet.transformer.")


def _declare(layer: nn.Layer, name: str, weight: Tensor, mode: str, splits_ffn: bool) -> None:
    family = next((kind.__name__ for kind in type(layer).__mro__ if _is_paddleformers(kind)), "")
    width, parts = weight.shape[-1], None
    if _APART.fullmatch(name) and mode == "split_head":
        size = getattr(layer, "head_dim", 0)
        parts = {"head_size": size} if size and width % size == 0 else None
    elif _QKV.search(name) and mode != "fused_qkv":
        parts = _of_attention(layer, family, name, width) if family else None
    elif _GATE_AND_UP.search(name) and splits_ffn:
        parts = {"parts": 2, "groups": width // 2 if "GptOss" in family else 1} if family else None
    else:
        return
    if parts is None:
        raise ValueError(
            f"Muon cannot tell which matrices or heads '{spec_of(weight).name}' is made of. Say so "
            "with paddle_moe.sharding.declare_parts, or set muon_qkv_update_mode='fused_qkv' and "
            "muon_ffn_split=False to take weights as they are."
        )
    declare_parts(weight, **parts)


def _of_attention(layer: Any, family: str, name: str, width: int) -> dict[str, Any] | None:
    if name == "qkv" and hasattr(layer, "num_heads"):  # of a vision encoder
        return {"parts": 3, "head_size": width // 3 // layer.num_heads}
    names = ("num_key_value_groups", "num_key_value_heads", "head_dim")
    queries, own_heads, size = (getattr(layer, each, 0) for each in names)
    if name != "qkv_proj" or width != own_heads * (queries + 2) * size:
        return None
    # All but Phi-3 keep each key and value head beside the queries that share it.
    groups = 1 if "Phi3" in family else layer.config.num_key_value_heads
    return {"parts": [queries, 1, 1], "groups": groups, "head_size": size}
