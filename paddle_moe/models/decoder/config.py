"""Reads, checks and writes a decoder's config, with the field names of its family."""

import copy
import dataclasses
import math
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from paddle_moe import _checks
from paddle_moe.files import tensor_files
from paddle_moe.models import config_checks
from paddle_moe.models.config_checks import rejecting_trainers
from paddle_moe.models.decoder import rotary, windows
from paddle_moe.models.decoder.families import (
    CARRIED,
    FAMILIES,
    NEUTRAL,
    OF_THE_SOURCE,
    SCALARS,
    Family,
)
from paddle_moe.models.output import NO_ROUTER_LOGITS
from paddle_moe.moe.mlp import ACTIVATIONS

_MOST = {
    "vocab_size": config_checks.MOST_TOKENS,
    "num_hidden_layers": config_checks.MOST_LAYERS,
    "max_position_embeddings": config_checks.MOST_POSITIONS,
}
_LEAST = {"moe_num_shared_experts": 0, "moe_layer_start_index": 0, "moe_layer_end_index": -1}
_KNOWN_OTHERS = {*CARRIED, *NEUTRAL, *windows.FIELDS}


@rejecting_trainers
@dataclass(frozen=True, init=False)
class CausalLMConfig:
    """Describes a `CausalLM` by the fields of a Hugging Face config.json. It is immutable.

    Its attributes have one spelling for all families, such as `num_experts` for Mixtral's
    `num_local_experts`. A field that the family lacks has a neutral value.

    Rotary positions (RoPE) come from `rope_parameters`, or from the older `rope_theta` and
    `rope_scaling`. Their `rope_type`, or `type`, is one of these:

    - `default` takes nothing more.
    - `linear` needs `factor`.
    - `llama3` needs `factor`, `low_freq_factor` and `high_freq_factor`, and may have
      `original_max_position_embeddings`.
    - `yarn` needs `factor`, where None means the ratio of the two context lengths. It may have
      `original_max_position_embeddings`, `attention_factor`, `beta_fast`, `beta_slow`, `mscale`,
      `mscale_all_dim` and `truncate`.

    Other families, RoPE types and activations are not supported. Nor are partial rotary positions,
    router jitter, soft caps and quantized weights. Sizes have these limits:

    - A model has at most 1,024 layers, and 131,072 experts in all layers together.
    - `vocab_size` is at most `2**24`, `max_position_embeddings` `2**31`, and any other size or
      count `2**28`.
    - One matrix, or one stack of experts, has at most `2**35` weights.

    Args:
        model_type: The family, such as "llama" or "qwen3_moe".
        **fields: The config's fields. The rest take the family's defaults.

    Raises:
        ValueError: A field is unknown or out of range, or asks for what is not supported.

    Examples:
        >>> config = CausalLMConfig("mixtral", num_local_experts=4, rope_theta=100.0)
        >>> config.num_experts, config.rope_parameters["rope_theta"], config.rms_norm_eps
        (4, 100.0, 1e-05)
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    hidden_act: str
    max_position_embeddings: int
    initializer_range: float
    rms_norm_eps: float
    tie_word_embeddings: bool
    pad_token_id: int | None
    bos_token_id: Any
    eos_token_id: Any
    rope_parameters: dict[str, Any]
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    head_bias: bool = False
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    norm_topk_prob: bool = True
    moe_num_shared_experts: int = 0
    decoder_sparse_step: int = 1
    moe_layer_start_index: int = 0
    moe_layer_end_index: int = -1
    mlp_only_layers: tuple[int, ...] = ()
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float | None = None  # in the place of 1 / sqrt(head_dim)
    logits_scaling: float = 1.0  # which divides
    # The fields of a sliding window, and those that mean nothing here. They are written back as
    # they came.
    other: dict[str, Any] = field(default_factory=dict, repr=False)

    def __init__(self, /, model_type: str, **fields: Any) -> None:
        self._read(model_type, fields)
        spellings = _spellings(self.family).values()
        unset = [each[0] for each in spellings if fields.keys().isdisjoint(each)]
        if unset and fields.get("output_router_logits"):
            raise ValueError(NO_ROUTER_LOGITS)
        # With every field given, as by `to_dict`, none can have been misspelt.
        for name in sorted(self.other.keys() - _KNOWN_OTHERS) if unset else ():
            meant = get_close_matches(name, unset, 1)
            hint = f"Did you mean '{meant[0]}'?" if meant else "Leave it out."
            raise ValueError(f"A {model_type} has no field '{name}'. {hint}")

    @classmethod
    def of_file(cls, model_type: str, fields: dict[str, Any]) -> "CausalLMConfig":
        """Lets unknown fields pass, as the files of other programs have many."""
        config = cls.__new__(cls)
        cls._read(config, model_type, fields)
        return config

    def _read(self, model_type: str, fields: dict[str, Any]) -> None:
        family = FAMILIES[_checks.choice("model_type", model_type, tuple(FAMILIES))]
        _require_supported(fields)
        own: dict[str, Any] = {"model_type": model_type, **family.fixed}
        read = {*rotary.FIELDS, *OF_THE_SOURCE}
        for name, spellings in _spellings(family).items():
            given = {each: fields[each] for each in spellings if each in fields}
            value = next(iter(given.values()), family.defaults[spellings[0]])
            if any(each != value for each in list(given.values())[1:]):
                raise ValueError(f"{given} are spellings of one field, and disagree. Keep one.")
            own[name] = _checked(name, next(iter(given), spellings[0]), value, own)
            read.update(spellings)
        context = own["max_position_embeddings"]
        own["rope_parameters"] = rotary.read_parameters(fields, family.rope_theta, context)
        other = {name: value for name, value in fields.items() if name not in read}
        vars(self).update(copy.deepcopy(own | {"other": other}))
        self._require_fit()

    def _require_fit(self) -> None:
        heads, shared = self.num_attention_heads, self.num_key_value_heads
        self._require_within_limits()
        self.sliding_windows()
        _checks.divides("num_key_value_heads", shared, "num_attention_heads", heads)
        if self.head_dim % 2:
            raise ValueError(f"head_dim is {self.head_dim}. Rotary positions need an even one.")
        if self.num_experts_per_tok > self.num_experts:
            name = _spellings(self.family)["num_experts_per_tok"][0]
            raise ValueError(
                f"{name}={self.num_experts_per_tok} is more than the {self.num_experts} experts. "
                "Lower it."
            )
        if (self.pad_token_id or 0) >= self.vocab_size:
            raise ValueError(
                f"pad_token_id={self.pad_token_id} is outside the vocabulary of {self.vocab_size}. "
                "Correct it, or make it null."
            )

    def _require_within_limits(self) -> None:
        def sizes(*names: str) -> dict[str, int]:
            return {spellings.get(name, (name,))[0]: getattr(self, name) for name in names}

        spellings = _spellings(self.family)
        [(name, experts)] = sizes("num_experts").items()
        in_all = {f"{name} in all layers": experts * self.num_hidden_layers}
        config_checks.require_at_most(config_checks.MOST_EXPERTS, in_all)
        for width in (
            sizes("vocab_size"),
            sizes("num_attention_heads", "head_dim"),
            sizes("intermediate_size"),
            sizes("moe_num_shared_experts", "moe_intermediate_size"),
            sizes("num_experts", "moe_intermediate_size"),
        ):
            config_checks.require_at_most(config_checks.MOST_WIDTH, width)
            config_checks.require_at_most(config_checks.MOST_WEIGHTS, sizes("hidden_size") | width)

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def sliding_windows(self) -> list[int | None]:
        """Returns each layer's attention window in tokens, or None where attention is full.

        A window may have any length, and includes the query's own token. As in transformers, the
        family decides which layers have the config's `sliding_window`:

        - `mistral` and `ministral` have it in the layers that `layer_types` names, or else in all.
        - `mixtral` has it in all layers, and so does `qwen3_moe` with `use_sliding_window`.
        - With `use_sliding_window`, `qwen2` and `qwen3` have it in the layers that `layer_types`
          names, or else from `max_window_layers` on.
        - Other families have none. Their config raises a `ValueError` for a window that is shorter
          than `max_position_embeddings`.
        """
        sizes = self.num_hidden_layers, self.max_position_embeddings
        return windows.read(self.other, self.family.window, *sizes)

    def is_sparse(self, layer: int) -> bool:
        last = self.num_hidden_layers if self.moe_layer_end_index < 0 else self.moe_layer_end_index
        return (
            self.num_experts > 0
            and self.moe_layer_start_index <= layer <= last
            and (layer + 1) % self.decoder_sparse_step == 0
            and layer not in self.mlp_only_layers
        )

    @classmethod
    def from_json_file(cls, path: str | Path, /, **changes: Any) -> "CausalLMConfig":
        """Reads a config.json. Fields of the file that mean nothing here are kept for an export.

        Args:
            path: The file.
            **changes: Override its fields, in any of the family's spellings.

        Returns:
            The config.

        Raises:
            ValueError: The file is not a valid config of a supported family.
        """
        given = tensor_files.read_json(Path(path))
        try:
            kind = _checks.choice("model_type", given.pop("model_type", None), tuple(FAMILIES))
            return cls.of_file(kind, _changed(given, changes, FAMILIES[kind]))
        except (TypeError, ValueError) as error:
            raise ValueError(f"In {path}: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields of a config.json, with RoPE in both the older and the newer spelling.

        It has every field, since the defaults differ between families and libraries.
        """
        fields = self.other | {"model_type": self.model_type}
        for name, spellings in _spellings(self.family).items():
            value = getattr(self, name)
            fields[spellings[0]] = list(value) if isinstance(value, tuple) else value
        return copy.deepcopy(fields | rotary.in_both_spellings(self.rope_parameters))


def _changed(fields: dict[str, Any], changes: dict[str, Any], family: Family) -> dict[str, Any]:
    if changes.get("output_router_logits"):
        raise ValueError(NO_ROUTER_LOGITS)
    groups = [*_spellings(family).values(), ("rope_parameters", "rope_scaling")]
    known = {*fields, *_KNOWN_OTHERS, *rotary.FIELDS, *(n for each in groups for n in each)}
    if unknown := sorted(changes.keys() - (known - OF_THE_SOURCE)):
        raise ValueError(
            f"'{unknown[0]}' is neither an option nor a field that can be changed. "
            "Check its spelling."
        )
    if changes.keys() & set(rotary.FIELDS):  # so that theta and the scaling change apart
        inner = fields.get("rope_scaling") or fields.get("rope_parameters")
        if isinstance(inner, dict) and "rope_theta" in inner:
            fields["rope_theta"] = inner.pop("rope_theta")
    replaced = {name for each in groups if changes.keys() & set(each) for name in each}
    return {name: value for name, value in fields.items() if name not in replaced} | changes


def upcycled(config: CausalLMConfig, num_experts: int, top_k: int, every: int) -> CausalLMConfig:
    """The config of the family that has the same model with experts."""
    if config.num_experts:
        raise ValueError(f"The model is a {config.model_type}, which has experts already.")
    if (kind := config.family.upcycles_to) is None:
        dense = ", ".join(name for name, each in FAMILIES.items() if each.upcycles_to)
        raise ValueError(
            f"No family with experts has the layers of a {config.model_type}. Only these can be "
            f"upcycled: {dense}."
        )
    own = {name: getattr(config, name) for name in _spellings(config.family)}
    own |= {"num_experts": num_experts, "num_experts_per_tok": top_k, "norm_topk_prob": True}
    own |= {"moe_intermediate_size": config.intermediate_size, "decoder_sparse_step": every}
    own |= {"moe_num_shared_experts": 0, "moe_layer_start_index": 0}
    spellings, (window, *other_windows) = _spellings(FAMILIES[kind]), set(config.sliding_windows())
    causes = [
        f"every={every}" if name == "decoder_sparse_step" else f"{name}={value}"
        for name, value in own.items()
        if (name not in spellings or name == "mlp_bias") and value != getattr(CausalLMConfig, name)
    ]
    if causes := causes + ["a sliding window in only some layers"] * len(other_windows):
        raise ValueError(
            f"A {config.model_type} becomes a {kind}, which cannot have {causes[0]}. "
            "Only a model without that can be upcycled."
        )
    taken = {each for names in spellings.values() for each in names}
    fields = {name: value for name, value in config.other.items() if name not in taken}
    fields |= {names[0]: own[name] for name, names in spellings.items() if name in own}
    fields |= {"rope_parameters": config.rope_parameters}
    if FAMILIES[kind].window:  # whose default is another, and holds for every layer
        fields["sliding_window"] = window
    return CausalLMConfig.of_file(kind, fields)


def with_vocab_size(config: CausalLMConfig, vocab_size: int) -> CausalLMConfig:
    fields: dict[str, Any] = config.to_dict() | {"vocab_size": vocab_size}
    if config.pad_token_id is not None:  # which may count from the end
        fields["pad_token_id"] %= config.vocab_size
    return CausalLMConfig.of_file(fields.pop("model_type"), fields)


def _spellings(family: Family) -> dict[str, tuple[str, ...]]:
    """The family's names for those of our fields that it has."""
    names = (each.name for each in dataclasses.fields(CausalLMConfig))
    every = {name: family.spellings.get(name, (name,)) for name in names}
    return {name: each for name, each in every.items() if each[0] in family.defaults}


def _require_supported(fields: dict[str, Any]) -> None:
    for name, neutral in NEUTRAL.items():
        if fields.get(name) not in (None, neutral):
            raise ValueError(
                f"{name} is {_checks.shown(fields[name])}, and CausalLM does not have the maths "
                f"for that. It takes only models where {name} is {neutral!r}."
            )


def _checked(name: str, spelling: str, value: Any, earlier: dict[str, Any]) -> Any:
    kind = CausalLMConfig.__annotations__[name]
    if value is None and name == "num_key_value_heads":
        value = earlier["num_attention_heads"]
    elif value is None and name == "head_dim":
        value = earlier["hidden_size"] // earlier["num_attention_heads"]
    if name == "hidden_act":
        return _checks.choice(spelling, "silu" if value == "swish" else value, tuple(ACTIVATIONS))
    if name == "mlp_only_layers":
        layers = _checks.sequence(spelling, value or (), of="layer numbers")
        return tuple(_checks.integer(spelling, each, least=0) for each in layers)
    if name == "pad_token_id" and value is not None:
        return _checks.integer(spelling, value, least=-earlier["vocab_size"])
    if name in SCALARS:
        if not 0 < (value := _checks.real(spelling, value)) < math.inf:
            raise ValueError(f"{spelling} is {value}. It must be finite, and more than 0.")
        return value
    if kind is int:
        value = _checks.integer(spelling, value, least=_LEAST.get(name, 1))
        config_checks.require_at_most(_MOST.get(name, config_checks.MOST_WIDTH), {spelling: value})
    if kind is bool:
        _checks.instance(spelling, value, bool, "true or false")
    return _checks.fraction(spelling, value) if kind is float else value
