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
    """Updates each matrix by its orthogonalized momentum, and all other weights by AdamW.

    It gathers each matrix from its shards, so the update is the same on any layout, and every rank
    must call `step`. AdamW's learning rate and weight decay carry over. For the clipped gradient g
    of a matrix W, and the scale s of `muon_version`, a step is::

        m = momentum m + (1 - momentum) g
        u = momentum m + (1 - momentum) g     or m, without nesterov
        X = u / |u|                           the Frobenius norm, with no epsilon
        for each (a, b, c):  A = X Xᵀ,  X = a X + (b A + c A A) X
        W = W (1 - lr weight_decay) - lr muon_extra_scale_factor s X

    A matrix without a gradient is not stepped. If its gradient is all zeros, as for an expert
    without tokens, X is 0, so the matrix and its momentum only decay. That test is exact and covers
    all shards, so one tiny element counts as a gradient.

    **Which weights take Muon.** Each of q, k, v, o, gate, up and down is a matrix, and so is each
    expert's, however they are stacked or sharded. State the parts of a fused weight with
    `sharding.declare_parts`. Embeddings, output heads, routers, norms, biases, convolutions and
    vectors take AdamW. The rule is chosen when Muon is given the weight, and `describe` shows it.
    What Muon can tell depends on `parameters`:

    - From the model, or the groups of `create_param_groups`, it knows each layer's class and the
      routers beside experts. It knows output heads by their usual names. Prefer this.
    - From `named_parameters()`, it knows Paddle's own embeddings and convolutions, and finds
      routers and heads by name. A weight of another class raises an error, unless it is ours, its
      class is named like a `Linear`, or it is a matrix with a bias.
    - From `parameters()`, it also cannot know the routers and heads of your own model. A matrix
      with the shape of a head raises an error.
    - In either list, a name from `ParamAttr` hides the layer's class. Such a weight with three axes
      raises an error. One with two takes AdamW if its name contains `embedding` or ends like
      `tok_emb`, `embed_tokens.weight` or `wte`. **An embedding with any other name takes Muon.**

    **Groups.** A group may set any argument from `momentum` to `adam_epsilon`, and `"use_muon"`.
    With False, its weights take AdamW. True overrides a misleading name, and is needed for a matrix
    other than a `Linear`'s that pipeline stages share, which would pass for a head. Vectors, and
    known embeddings and routers, still take AdamW in such a group.

    **Resuming.** `load_checkpoint` and `set_state_dict` give each weight the rule that it was saved
    with, and its moments. Under ZeRO, a rank with none of that state follows by the next step. The
    load raises an error if `"use_muon"` or `muon_exclude_patterns` asks for the other rule, or if
    the state is an AdamW's. Under ZeRO, each rank judges that by its own `state_dict`.

    To give a weight the rule of a new run, load as usual, and hand the state to a new optimizer
    without that weight's entries. Its moments then start from zero::

        state = muon.state_dict()
        state = {k: v for k, v in state.items() if not k.startswith(f"{weight.name}_")}
        muon = pm.optimizer.Muon(1e-3, model)
        muon.set_state_dict(state)

    **Where it works.** It works in `DistributedOptimizer`, with `sync_gradients` or `DataParallel`,
    and under fleet's layers, pipeline, ZeRO stage 1 and `split_param`. There, replicas share the
    work. If you reduce gradients by hand, each replica does all of it. On a GPU its buffers take
    about 1 GiB for bf16 weights, and up to 5 GiB on a rank that holds replicas of many other ranks'
    matrices.

    All ranks raise an error for a shard that no parameter attribute describes, replicas that start
    unequal, fleet's `tensor_fusion`, ZeRO stages 2 and 3, DistTensors, and a matrix with a
    regularizer or with offloaded state.

    Args:
        learning_rate: A number or a scheduler, for Muon and AdamW alike.
        parameters: The model, its parameters with or without their names, or groups of them.
        momentum: The decay of the matrices' momentum, from 0 to under 1.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The coefficient of the decoupled weight decay, for Muon and AdamW alike.
        ns_steps: The number of Newton-Schulz iterations. If there are fewer coefficients, the last
            ones are repeated.
        ns_coeff_type: The iterations' coefficients, which are "quintic", "polar_express", or
            "simple" as in PyTorch.
        ns_coeffs: An (a, b, c) for each iteration, in place of `ns_coeff_type`.
        ns_matmul_dtype: The type of the iterations, to which X is rounded after it is normalized in
            fp32. The default is float16 for bf16 and fp16 weights on a GPU, and otherwise float32.
            float64 weights keep their type, and Paddle's setting for TF32 holds.
        muon_version: Selects the scale s for a matrix of `in` rows and `out` columns.

            - Version 3 has `sqrt(max(in, out))`.
            - Version 2 has `sqrt(out / in)`.
            - Version 1 has `sqrt(max(1, out / in))`.

        muon_extra_scale_factor: A further factor for the update of each matrix.
        muon_qkv_update_mode: With "split_qkv", each of q, k and v is a matrix. With "split_head",
            each of their heads is.
        muon_exclude_patterns: A weight whose name contains one of these strings takes AdamW. One
            with a dot matches as a path, so "mlp.gate" does not match `mlp.gate_proj`.
        adam_beta1: The decay of the first moment, for the weights that take AdamW.
        adam_beta2: The decay of the second moment, for those weights.
        adam_epsilon: The epsilon for those weights.
        grad_clip: The gradient clipping, such as a `paddle_moe.ClipGradByGlobalNorm`.
        options: Other arguments of our `AdamW`, such as `compact_state`. `beta1`, `beta2` and
            `epsilon` stand for the arguments that begin with `adam_`.

    Raises:
        ValueError: A setting is out of range, the choice of rule needs the model or its names, or
            `"use_muon": True` is given for a convolution or a weight of four axes.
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
