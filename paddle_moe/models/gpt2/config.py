"""Reads, checks and writes GPT-2's config, with Hugging Face's field names."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paddle_moe import _checks
from paddle_moe.files import tensor_files
from paddle_moe.models import config_checks
from paddle_moe.models.config_checks import rejecting_trainers
from paddle_moe.moe.mlp import ACTIVATIONS


@rejecting_trainers
@dataclass(kw_only=True)
class GPT2Config:
    """Describes a GPT-2 by Hugging Face's fields, with the smallest model's as defaults.

    The size limits of `CausalLMConfig` apply. `n_positions` is at most `2**24`, and `n_inner`
    `2**30`.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A field is out of range, or `n_head` does not divide `n_embd`.
    """

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 50256
    eos_token_id: int | None = 50256
    # The fields of a config.json that mean nothing here. They are written back as they came.
    other: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name, most in _MOST.items():
            size = self.inner_size if name == "n_inner" else getattr(self, name)
            config_checks.require_at_most(most, {name: _checks.integer(name, size)})
        _checks.divides("n_head", self.n_head, "n_embd", self.n_embd)
        for name, size in {
            "vocab_size": self.vocab_size,
            "n_positions": self.n_positions,
            "n_inner": self.inner_size,
            "3 * n_embd": 3 * self.n_embd,
        }.items():
            config_checks.require_at_most(
                config_checks.MOST_WEIGHTS, {"n_embd": self.n_embd, name: size}
            )
        for name in (
            "resid_pdrop",
            "embd_pdrop",
            "attn_pdrop",
            "layer_norm_epsilon",
            "initializer_range",
        ):
            setattr(self, name, _checks.fraction(name, getattr(self, name)))
        for name in (
            "scale_attn_weights",
            "scale_attn_by_inverse_layer_idx",
            "tie_word_embeddings",
        ):
            _checks.instance(name, getattr(self, name), bool, "true or false")
        _checks.choice("activation_function", self.activation_function, tuple(ACTIVATIONS))

    @property
    def inner_size(self) -> int:
        return 4 * self.n_embd if self.n_inner is None else self.n_inner

    @classmethod
    def from_json_file(cls, path: str | Path) -> "GPT2Config":
        """Reads a config.json.

        Args:
            path: The file.

        Returns:
            The config.

        Raises:
            ValueError: The file does not describe a plain GPT-2.
        """
        given = tensor_files.read_json(Path(path))
        if given.get("model_type", "gpt2") != "gpt2" or given.get("add_cross_attention"):
            raise ValueError(f"{path} does not describe a plain GPT-2, the only kind read here.")
        for alias, name in _ALIASES.items():
            if alias in given:
                given[name] = given.pop(alias)
        known = {each.name for each in dataclasses.fields(cls)} - {"other"}
        try:
            other = {name: value for name, value in given.items() if name not in known}
            return cls(**{name: given[name] for name in known & set(given)}, other=other)
        except (TypeError, ValueError) as error:
            raise ValueError(f"In {path}: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        own = dataclasses.asdict(self)
        return {**own.pop("other"), **own, "model_type": "gpt2"}


_MOST = {
    "vocab_size": config_checks.MOST_TOKENS,
    "n_positions": config_checks.MOST_TOKENS,
    "n_embd": config_checks.MOST_WIDTH,
    "n_layer": config_checks.MOST_LAYERS,
    "n_head": config_checks.MOST_WIDTH,
    "n_inner": 4 * config_checks.MOST_WIDTH,
}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
