"""The job whose `state_dict`s lie in tests/data/state-dicts, from `write_samples` on two ranks.

They were written by b519403, and must load in every later release.
"""

from pathlib import Path

import numpy as np
import paddle

import paddle_moe as pm

FOLDER = Path(__file__).parents[1] / "data/state-dicts"
KINDS = ("plain", "ZeRO")


class Job:
    def __init__(self, kind):
        self.kind, self.layout = kind, pm.Layout(sharding=2 if kind == "ZeRO" else 1)
        rules = [pm.adaptive.AdaGC(warmup_steps=1), pm.adaptive.ZClip(warmup_steps=2)]
        self.clip = pm.ClipGradByGlobalNorm(50.0, layout=self.layout, adaptive=rules)
        self.rate = paddle.optimizer.lr.StepDecay(0.1, 1, 0.8)
        with paddle.utils.unique_name.guard():
            self.model = pm.MoELayer(4, 12, num_experts=2)
            groups = pm.create_param_groups(self.model, 0.0, exempt_norms_and_biases=True)
            self.optimizer = pm.optimizer.AdamW(self.rate, parameters=groups, grad_clip=self.clip)
        for each in self.model.parameters():
            each.set_value(paddle.zeros_like(each))
        if kind == "ZeRO":
            self.optimizer = pm.optimizer.DistributedOptimizer(self.optimizer, self.layout)

    def train(self, steps):
        for step in steps:
            for each in self.model.parameters():
                gradient = np.cos((1 + step) * np.arange(int(each.size))) * (1 + step)
                each.clone().backward(paddle.to_tensor(gradient.reshape(each.shape), "float32"))
            self.optimizer.step()
            self.optimizer.clear_grad()
            self.rate.step()
        return self.model.state_dict()

    @property
    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "clip": self.clip}

    @property
    def file(self):
        return str(FOLDER / f"{self.kind}-{self.layout.rank}.pdopt")


def write_samples():
    for job in map(Job, KINDS):
        job.train(range(3))
        paddle.save({name: each.state_dict() for name, each in job.parts.items()}, job.file)
