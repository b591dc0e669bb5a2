"""Defines the public Muon optimizer, and reads its arguments."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from paddle_moe._paddle.optimizers import ParamGroup, add_option
from paddle_moe.interop import paddle_reducers
from paddle_moe.layout.names import remember_names
from paddle_moe.optimizer.fused import FusedOptimizer, without_names
from paddle_moe.optimizer.groups import mark_norms_and_gates
from paddle_moe.optimizer.muon.rule import MuonRule, NewtonSchulzOptions
from paddle_moe.optimizer.step_inputs import StepInputs
from paddle_moe.optimizer.update_rules import Option, Rule

_OWN_ARGUMENTS = (
    *("momentum", "nesterov", "ns_steps", "ns_coeff_type", "ns_coeffs", "ns_matmul_dtype"),
    *("muon_version", "muon_extra_scale_factor", "muon_qkv_update_mode", "muon_exclude_patterns"),
)
_OF_ADAM = {"beta1": 0.9, "beta2": 0.95, "epsilon": 1e-8}


class Muon(FusedOptimizer, paddle.optimizer.AdamW):
    """Steps each matrix by its orthogonalised momentum, and all other weights by AdamW.

    The update is the same on any layout. A rate and a decay that suit AdamW carry over. A matrix
    whose gradient is all zeros only decays. A group may set any argument from `momentum` to
    `adam_epsilon`, and `"use_muon"`.

    Args:
        learning_rate: A number or a scheduler, for Muon and AdamW alike.
        parameters: The model, whose layers' classes then choose each weight's rule. Or its
            parameters with or without their names, or groups of them.
        momentum: The decay of the matrices' momentum, from 0 to under 1.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: Decoupled, as in AdamW.
        ns_steps: How many iterations. Past their end, the last coefficients are repeated.
        ns_coeff_type: "quintic", "simple" or "polar_express".
        ns_coeffs: An (a, b, c) for each iteration, in place of those.
        ns_matmul_dtype: By default float32, but float16 for bf16 or fp16 weights on a GPU.
        muon_version: The scale of an update: 3 for sqrt(max(in, out)), 2 for sqrt(out / in), and 1
            for that but at least 1. It is multiplied by `muon_extra_scale_factor`.
        muon_qkv_update_mode: "split_head" takes each head of q, k and v as a matrix.
        muon_exclude_patterns: A weight whose name has one of these takes AdamW.
        adam_beta1, adam_beta2, adam_epsilon: For the weights that take AdamW.
        grad_clip: A gradient clip, as in Paddle.
        options: Those of our AdamW, such as `compact_state`. `beta1`, `beta2` and `epsilon` stand
            for the arguments that begin with `adam_`.

    Raises:
        ValueError: A setting is out of range, or the choice of rule needs the model or its names,
            or `"use_muon": True` is given for a weight that is not made of matrices.
        NotImplementedError: Paddle is in static mode.

    Examples:
        >>> layer = paddle.nn.Linear(4, 4, paddle.nn.initializer.Constant(0), False)
        >>> optimizer = Muon(1.0, layer, ns_coeffs=[(1.5, -0.5, 0)], ns_steps=20)
        >>> (layer.weight * paddle.diag(paddle.to_tensor([1.0, 10, -100, 0]))).sum().backward()
        >>> optimizer.step()
        >>> [round(each, 4) for each in layer.weight.diagonal().tolist()]
        [-0.4, -0.4, 0.4, 0.0]
    """

    takes_compact_state = True

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        parameters: Any = None,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        weight_decay: float = 0.01,
        ns_steps: int = 5,
        ns_coeff_type: str = "quintic",
        ns_coeffs: Sequence[Sequence[float]] | None = None,
        ns_matmul_dtype: Any = None,
        muon_version: int = 3,
        muon_extra_scale_factor: float = 0.2,
        muon_qkv_update_mode: str = "split_qkv",
        muon_exclude_patterns: Sequence[str] = (),
        adam_beta1: float = _OF_ADAM["beta1"],
        adam_beta2: float = _OF_ADAM["beta2"],
        adam_epsilon: float = _OF_ADAM["epsilon"],
        grad_clip: Any = None,
        **options: Any,
    ) -> None:
        _require_eager(paddle.in_dynamic_mode())
        self._own_options = {name: own for name, own in locals().items() if name in _OWN_ARGUMENTS}
        given = zip(_OF_ADAM.items(), (adam_beta1, adam_beta2, adam_epsilon), strict=True)
        options |= {f"adam_{name}": own for (name, usual), own in given if own is not usual}
        super().__init__(
            learning_rate=learning_rate,
            parameters=_listed(parameters),
            weight_decay=weight_decay,
            grad_clip=grad_clip,
            **_OF_ADAM | _in_adams_spelling(options),
        )

    def take_over_with(self, options: Mapping[str, Any], is_compact: bool) -> None:
        """For an AdamW that has become a Muon. Arguments that are left out get their defaults."""
        defaults = inspect.signature(Muon).parameters
        self._own_options = {n: options.get(n, defaults[n].default) for n in _OWN_ARGUMENTS}
        self.take_over(is_compact)

    def make_rule(self, option: Option) -> Rule:
        for name, value in self._own_options.items():
            add_option(self, name, value)
        rule, inputs = MuonRule(option), StepInputs(self)
        rule.settings_of(by_group := list(map(inputs.option, inputs.groups)))
        for each in by_group:
            NewtonSchulzOptions.of(each)
        return rule

    def _takes_fused_path(self) -> bool:
        _require_eager(super()._takes_fused_path())
        return True

    def _add_param_group(self, param_group: ParamGroup) -> None:
        super()._add_param_group(_in_adams_spelling(param_group))


def _require_eager(is_eager: bool) -> None:
    if not is_eager:
        raise NotImplementedError(
            "Muon works in eager mode only, and not under auto-parallel. Use AdamW there."
        )


def _listed(parameters: Any) -> Any:
    """Parameters, or groups of them with AdamW's names for its settings."""
    if isinstance(parameters, paddle.nn.Layer):
        paddle_reducers.mark_ties(parameters)
        mark_norms_and_gates(parameters)
        remember_names(parameters)
        return parameters.parameters()
    listed = without_names(parameters)
    if not isinstance(listed, list):
        return listed
    return [_in_adams_spelling(each) if isinstance(each, dict) else each for each in listed]


def _in_adams_spelling(options: dict[str, Any]) -> dict[str, Any]:
    found = dict(options)
    for name in (name for name in _OF_ADAM if f"adam_{name}" in options):
        if found.setdefault(name, own := found.pop(f"adam_{name}")) != own:
            raise ValueError(f"{name} and adam_{name} are one setting, but differ. Give only one.")
    return found
