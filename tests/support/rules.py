"""The adaptive rules in NumPy, from their descriptions, on the norms of whole tensors."""

import numpy as np

from paddle_moe.adaptive import SkipSpikes, ZClip


class Reference:
    def __init__(self, rules, clip_norm=np.inf, order=2):
        self.rules, self.clip_norm, self.order = rules, clip_norm, order
        self.window, self.warm_up, self.history, self.steps = [], [], None, 0

    def step(self, norms):
        """Returns the global factor, 0 for a skip, and each tensor's whole factor."""
        given = norms = np.array(norms, float)
        if not np.isfinite(norms).all():
            return 0, 0 * np.ones_like(norms)
        factor, lessons = 1.0, []
        for rule in self.rules:
            norm = np.linalg.norm(norms, self.order)
            if isinstance(rule, SkipSpikes):
                last, self.window = self.window[-rule.window :], [*self.window, norm]
                is_ready = len(last) >= max(2, rule.window / 2)
                if is_ready and norm > np.mean(last) + rule.sigmas * np.std(last, ddof=1):
                    return 0, 0 * norms
            elif isinstance(rule, ZClip):
                left = self._z_clipped(rule, norm)
                lessons.append(lambda rule=rule, left=left: self._learn_z(rule, left))
                factor, norms = factor * left / norm, norms * left / norm
            else:
                known = np.zeros_like(norms) if self.history is None else self.history
                acts = (known > 0) & (self.steps >= rule.warmup_steps)
                norms = left = np.where(acts, np.minimum(norms, rule.ratio * known), norms)
                lessons.append(lambda r=rule, k=known, c=left: self._learn_each(r, k, c, final))
        ceiling = min(1.0, self.clip_norm / np.linalg.norm(norms, self.order))
        final = norms * ceiling
        for learn in lessons:
            learn()
        self.steps += 1
        return factor * ceiling, final / np.where(given > 0, given, 1)

    def _z_clipped(self, rule, norm):
        if self.steps < rule.warmup_steps:
            return norm
        z = (norm - self.mean) / (self.variance**0.5 + 1e-6)
        return self.mean + rule.z_thresh**2 * self.variance**0.5 / z if z > rule.z_thresh else norm

    def _learn_z(self, rule, left):
        if self.steps < rule.warmup_steps:
            self.warm_up.append(left)
            self.mean, self.variance = np.mean(self.warm_up), np.var(self.warm_up)
        else:
            self.mean = rule.alpha * self.mean + (1 - rule.alpha) * left
            self.variance = rule.alpha * self.variance + (1 - rule.alpha) * (left - self.mean) ** 2

    def _learn_each(self, rule, known, left, final):
        if self.steps < rule.warmup_steps:
            new = np.where(known > 0, np.minimum(known, final), final)
        else:
            new = np.where(known > 0, rule.beta * known + (1 - rule.beta) * left, left)
        self.history = np.where(left > 0, new, known)
