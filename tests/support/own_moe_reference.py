"""The model of examples/own_moe.py in NumPy's float64, with its backward written out.

It runs every expert on every token. Each part returns its result and its backward.
"""

import numpy as np

from support import muon


def softmax(x):
    shares = np.exp(x - x.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def through_softmax(shares, gradient):
    return shares * (gradient - (gradient * shares).sum(-1, keepdims=True))


class Reference:
    def __init__(self, weights, rule):
        self.weights, self.rule = dict(weights), rule

    def step(self, step):
        """Returns the norm, and leaves the `gradients`."""
        ids = (np.arange(56).reshape(8, 7) * 3 + step) % 50
        x, backwards, self.gradients = self.weights["embed.weight"][ids[:, :-1]], [], {}
        for block in ("first", "second"):
            for part in (self.attention, self.moe):
                added, backward = part(block, x)
                x, backwards = x + added, [backward, *backwards]
        logits, of_head = self.linear("head", x)
        gradient = of_head((softmax(logits) - np.eye(50)[ids[:, 1:]]) / 48)
        for backward in backwards:
            gradient = gradient + backward(gradient)
        self.gradients["embed.weight"] = np.einsum("btv,bth->vh", np.eye(50)[ids[:, :-1]], gradient)
        return self.rule.step(self.weights, self.gradients)

    def linear(self, name, x):
        weight = self.weights[f"{name}.weight"]

        def backward(gradient):
            self.gradients[f"{name}.weight"] = np.einsum("bti,bto->io", x, gradient)
            self.gradients[f"{name}.bias"] = gradient.sum((0, 1))
            return gradient @ weight.T

        return x @ weight + self.weights[f"{name}.bias"], backward

    def attention(self, block, x):
        fused, of_up = self.linear(f"{block}.attention.up", x)
        q, k, v = np.split(fused.reshape(8, 6, 8, 8), [4, 6], 2)
        k, v = k.repeat(2, 2), v.repeat(2, 2)
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5
        shares = softmax(np.where(np.tri(6), scores, -np.inf))
        mixed = np.einsum("bhqk,bkhd->bqhd", shares, v).reshape(8, 6, 32)
        result, of_down = self.linear(f"{block}.attention.down", mixed)

        def backward(gradient):
            heads = of_down(gradient).reshape(8, 6, 4, 8)
            of_scores = through_softmax(shares, np.einsum("bqhd,bkhd->bhqk", heads, v)) / 8**0.5
            of_q = np.einsum("bhqk,bkhd->bqhd", of_scores, k)
            of_k, of_v = (
                np.einsum("bhqk,bqhd->bkhd", *pair).reshape(8, 6, 2, 2, 8).sum(3)
                for pair in ((of_scores, q), (shares, heads))
            )
            return of_up(np.concatenate([of_q, of_k, of_v], 2).reshape(8, 6, 64))

        return result, backward

    def mlp(self, name, x):
        fused, of_up = self.linear(f"{name}.up", x)
        gate, up = np.split(fused, 2, -1)
        share = 1 / (1 + np.exp(-gate))
        result, of_down = self.linear(f"{name}.down", gate * share * up)

        def backward(gradient):
            inner = of_down(gradient)
            of_gate = inner * up * share * (1 + gate * (1 - share))
            return of_up(np.concatenate([of_gate, inner * gate * share], -1))

        return result, backward

    def moe(self, block, x):
        logits, of_router = self.linear(f"{block}.router", x)
        scores = softmax(logits)
        is_chosen = (-scores).argsort(-1).argsort(-1) < 2
        gates = scores * is_chosen
        results, backwards = zip(
            *(self.mlp(f"{block}.experts.{n}", x) for n in range(4)), strict=True
        )

        def backward(gradient):
            of_gates = np.einsum("bth,ebth->bte", gradient, results) * is_chosen
            of_experts = (each(gradient * gates[..., [n]]) for n, each in enumerate(backwards))
            return of_router(through_softmax(scores, of_gates)) + sum(of_experts)

        return np.einsum("bte,ebth->bth", gates, results), backward


def columns(name, shape):
    """Those of each matrix under Muon, or None for AdamW."""
    if len(shape) < 2 or not name.endswith(("up.weight", "down.weight")):
        return None
    if name.endswith("down.weight"):
        return muon.WHOLE
    return np.split(np.arange(shape[1]), [32, 48] if "attention" in name else 2)
