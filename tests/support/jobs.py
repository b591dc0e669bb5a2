"""A training job on packed micro-batches, with the settings of support/reference."""

import paddle

import paddle_moe as pm
from paddle_moe.models import CausalLM, CausalLMConfig
from support import reference
from support.decoders import fields_of
from support.packing import own_batches, step_of
from support.runs import casting, step_and_clear

AUX, STEPS = 0.3, 3


def config_of(family, tied=False, layers=5):
    fields = {"num_hidden_layers": layers, "tie_word_embeddings": tied, "initializer_range": 0.3}
    fields |= {"rope_parameters": {"rope_theta": 100.0}}
    return CausalLMConfig(family, **fields_of(family, **fields))


def new_model(family, tied, layout=None, seed=1, **options):
    paddle.seed(seed)
    return CausalLM(config_of(family, tied), layout=layout, **options)


class Job:
    def __init__(self, model, layout, wraps=True, scaler=None, kind="AdamW", **options):
        self.model, self.layout, self.scaler = model, layout, scaler
        self.clip = pm.ClipGradByGlobalNorm(reference.LIMIT)
        groups = pm.create_param_groups(model, reference.DECAY)
        options |= {"epsilon": reference.EPSILON, "parameters": groups, "grad_clip": self.clip}
        self.optimizer = getattr(pm.optimizer, kind)(reference.RATE, **options)
        if wraps:
            self.optimizer = pm.optimizer.DistributedOptimizer(self.optimizer, layout)

    def step(self, number):
        with casting(self.scaler and "O2", "float16"):
            result = self.model.forward_backward(
                own_batches(step_of(number), self.layout),
                optimizer=self.optimizer,
                scaler=self.scaler,
                aux_loss_coef=AUX,
                z_loss_coef=reference.Z_LOSS,
            )
        step_and_clear(self.optimizer, self.scaler)
        getattr(self.model, "update_balance", id)(reference.BALANCE_RATE)
        losses = (
            0 if e is None else e.item() for e in (result.loss, result.aux_loss, result.z_loss)
        )
        return reference.Figures(*losses, self.clip.last_norm, result.tokens.item())
