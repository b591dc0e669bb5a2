"""Muon in NumPy's float64, as the textbook has it. It shares no code with the package."""

import numpy as np

from support.tensors import values

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
SIMPLE = [(3.4445, -4.7750, 2.0315)] * 5
POLAR_EXPRESS = [
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
]
WHOLE = [slice(None)]


def orthogonalised(matrix, coefficients=QUINTIC):
    x = matrix / (np.linalg.norm(matrix) or 1)
    for a, b, c in coefficients:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def equal_parts(width, count):
    return np.split(np.arange(width), count)


def published(name, shape, head_size=None):
    """The columns of each published matrix in a weight of our models, or None for AdamW."""
    layer = name.removesuffix(".weight").rpartition(".")[2]
    if layer in ("q_proj", "k_proj", "v_proj", "c_attn"):
        return equal_parts(
            shape[-1], shape[-1] // head_size if head_size else 1 + 2 * ("c_" in layer)
        )
    if layer == "up_proj" or (layer == "w1" and not name.startswith("transformer")):
        return equal_parts(shape[-1], 2)
    return WHOLE if layer in ("o_proj", "down_proj", "c_proj", "c_fc", "w1", "w2") else None


class Muon:
    """`columns(name, shape)` gives those of each matrix of a weight, or None for AdamW."""

    def __init__(
        self,
        columns=lambda _, shape: WHOLE if len(shape) > 1 else None,
        rate=0.02,
        decay=0.01,
        epsilon=1e-8,
        limit=np.inf,
        momentum=0.95,
        nesterov=True,
        coefficients=QUINTIC,
        scale=lambda inputs, outputs: 0.2 * np.sqrt(max(inputs, outputs)),
    ):
        vars(self).update(locals(), state={})

    def step(self, weights, gradients):
        """Replaces those of the weights that have gradients, and returns the norm."""
        norm = np.sqrt(sum(np.square(each).sum() for each in gradients.values()))
        for name, gradient in gradients.items():
            gradient = gradient * (self.limit / norm if norm > self.limit else 1)
            columns = self.columns(name, gradient.shape)
            move = (
                self._adam(name, gradient)
                if columns is None
                else self._muon(name, gradient, columns)
            )
            weights[name] = weights[name] * (1 - self.rate * self.decay) - self.rate * move
        return norm

    def _adam(self, name, gradient):
        first, second, steps = self.state.get(name, (0, 0, 0))
        first, second = 0.9 * first + 0.1 * gradient, 0.95 * second + 0.05 * gradient**2
        self.state[name] = first, second, (steps := steps + 1)
        return first / (1 - 0.9**steps) / (np.sqrt(second / (1 - 0.95**steps)) + self.epsilon)

    def _muon(self, name, gradient, columns):
        added = (1 - self.momentum) * gradient
        moment = self.state[name] = self.momentum * self.state.get(name, 0) + added
        move = self.momentum * moment + added if self.nesterov else moment.copy()
        stacks = (each.reshape(-1, *move.shape[-2:]) for each in (move, gradient))
        for stacked, given in zip(*stacks, strict=True):
            for own in columns:
                matrix = stacked[:, own] * given[:, own].any()
                stacked[:, own] = self.scale(*matrix.shape) * orthogonalised(
                    matrix, self.coefficients
                )
        return move


def assert_moved_alike(found, expected, start, tolerance=1e-4):
    """Relative to how far each weight has moved. `found` may have only some of them."""
    assert found
    for name, weight in found.items():
        weight = weight if isinstance(weight, np.ndarray) else values(weight)
        error, distance = (np.linalg.norm(expected[name] - each) for each in (weight, start[name]))
        assert error < tolerance * distance, (name, error / distance)
