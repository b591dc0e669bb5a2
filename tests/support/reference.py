"""A decoder and its training in float64, which share no code with the package.

It takes one document at a time, runs every expert on every token, and steps in NumPy.
"""

from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import functional

RATE, DECAY, EPSILON, LIMIT, Z_LOSS, BALANCE_RATE = 0.02, 0.1, 1e-3, 1.0, 0.01, 0.01


class Figures(NamedTuple):
    loss: float
    aux_loss: float
    z_loss: float
    norm: float
    tokens: int


class Reference:
    def __init__(self, config, state, aux_loss_coef, rule=None):
        self.rule = rule
        self.config, self.aux_loss_coef, self.steps = config, aux_loss_coef, 0
        self.weights = {name: each.astype("float64").numpy() for name, each in state.items()}
        if config.tie_word_embeddings:
            del self.weights["lm_head.weight"]
        self.moments = {name: [0, 0] for name in self.weights if "correction" not in name}

    def step(self, micro_batches):
        self.live = {n: paddle.to_tensor(w, stop_gradient=False) for n, w in self.weights.items()}
        total, tokens, aux, z, loads = 0, 0, [], [], {}
        for rows in micro_batches:
            self.routed = {}
            for ids, labels in (document for row in rows for document in row):
                wanted = np.append(labels[1:], -100)[:, None] == np.arange(self.config.vocab_size)
                scores = functional.log_softmax(self.logits(ids))
                total -= (scores * paddle.to_tensor(wanted.astype("float64"))).sum()
                tokens += wanted.sum()
            for name, calls in self.routed.items():
                logits, chosen = (paddle.concat(each) for each in zip(*calls, strict=True))
                shares = chosen.sum(0) / chosen.sum()
                aux.append(len(shares) * (functional.softmax(logits).mean(0) * shares).sum())
                z.append(logits.logsumexp(1).square().mean())
                loads[name] = loads.get(name, 0) + chosen.sum(0).numpy()
        loss = total / tokens
        aux, z = (sum(each) / len(each) if each else 0 * loss for each in (aux, z))
        (loss + self.aux_loss_coef * aux + Z_LOSS * z).backward()
        norm = self._update(loads)
        return Figures(loss.item(), aux.item(), z.item(), norm, tokens)

    def _update(self, loads):
        gradients = {name: self.live[name].grad.numpy() for name in self.moments}
        for name, load in loads.items():
            if (key := f"{name}.correction.bias") in self.weights:
                self.weights[key] = self.weights[key] + BALANCE_RATE * np.sign(load.mean() - load)
        return (
            self._adam(gradients) if self.rule is None else self.rule.step(self.weights, gradients)
        )

    def _adam(self, gradients):
        norm = np.sqrt(sum(np.square(each).sum() for each in gradients.values()))
        self.steps += 1
        for name, (first, second) in self.moments.items():
            gradient = gradients[name] * LIMIT / max(norm, LIMIT)
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            self.moments[name] = first, second
            move = first / (1 - 0.9**self.steps)
            move /= np.sqrt(second / (1 - 0.999**self.steps)) + EPSILON
            self.weights[name] = self.weights[name] * (1 - RATE * DECAY) - RATE * move
        return norm

    def logits(self, ids):
        config, table = self.config, self.live["embed_tokens.weight"]
        rows = paddle.gather(table, paddle.to_tensor(ids))
        is_padding = paddle.to_tensor((ids == config.pad_token_id)[:, None].astype("float64"))
        x = (rows * (1 - is_padding) + rows.detach() * is_padding) * config.embedding_multiplier
        for layer in (f"layers.{index}" for index in range(config.num_hidden_layers)):
            mixed = self._attend(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))
            x = x + mixed * config.residual_multiplier
            mixed = self._mlp(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm", x))
            x = x + mixed * config.residual_multiplier
        head = self.live.get("lm_head.weight", table)
        return paddle.matmul(self._norm("norm", x), head, transpose_y=True) / config.logits_scaling

    def _norm(self, name, x):
        size = (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
        return x / size * self.live[f"{name}.weight"]

    def _attend(self, name, x):
        config, size, length = self.config, self.config.head_dim, len(x)
        q, k, v = (
            (x @ self.live[f"{name}.{each}_proj.weight"]).reshape([length, -1, size])
            for each in "qkv"
        )
        if f"{name}.q_norm.weight" in self.live:
            q, k = self._norm(f"{name}.q_norm", q), self._norm(f"{name}.k_norm", k)
        q, k = (each @ self._turns(length) for each in (q, k))
        hidden = paddle.to_tensor(np.triu(np.full((length, length), -1e300), 1))
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = q.transpose([1, 0, 2]) @ k.transpose([1, 2, 0])
        scores = scores * (config.attention_multiplier or size**-0.5) + hidden
        heads = (functional.softmax(scores) @ v.transpose([1, 0, 2])).transpose([1, 0, 2])
        return heads.reshape([length, -1]) @ self.live[f"{name}.o_proj.weight"]

    def _turns(self, length):
        """A rotation matrix for each position."""
        size, theta = self.config.head_dim, self.config.rope_parameters["rope_theta"]
        turns, is_ernie = np.zeros((length, size, size)), self.config.model_type == "ernie4_5_moe"
        for pair in range(size // 2):
            a, b = (2 * pair, 2 * pair + 1) if is_ernie else (pair, pair + size // 2)
            angles = np.arange(length) * theta ** (-2 * pair / size)
            turns[:, a, a] = turns[:, b, b] = np.cos(angles)
            turns[:, a, b], turns[:, b, a] = np.sin(angles), -np.sin(angles)
        return paddle.to_tensor(turns)

    def _mlp(self, name, x):
        def gated(first, second):
            gate, up = paddle.split(x @ first, 2, -1)
            return (gate * functional.sigmoid(gate) * up) @ second

        def dense(at):
            return gated(self.live[f"{at}.up_proj.weight"], self.live[f"{at}.down_proj.weight"])

        if f"{name}.router.weight" not in self.live:
            return dense(name)
        logits = x @ self.live[f"{name}.router.weight"]
        scores = functional.softmax(logits)
        deciding = scores.numpy() + self.weights.get(f"{name}.correction.bias", 0)
        ranks = (-deciding).argsort(1).argsort(1)
        chosen = paddle.to_tensor((ranks < self.config.num_experts_per_tok).astype("float64"))
        self.routed.setdefault(name, []).append((logits, chosen))
        shares = scores * chosen
        shares = shares / shares.sum(1, keepdim=True) if self.config.norm_topk_prob else shares
        every = gated(self.live[f"{name}.experts.w1"], self.live[f"{name}.experts.w2"])
        mixed = (every * shares.T.unsqueeze(2)).sum(0)
        return (
            mixed + dense(f"{name}.shared_experts") if self.config.moe_num_shared_experts else mixed
        )
