"""A small MoE training job, for tests of checkpoints."""

from pathlib import Path

import paddle

import paddle_moe as pm
from support.models import ids, own_slice, state_bits, tiny_gpt2

# Each was written by `write_sample` on tp 2 x ep 2, and must load in every later release.
SAMPLES = {
    version: Path(__file__).parents[1] / f"data/checkpoint-v{version}" for version in (1, 2, 3)
}
SAMPLE_EXTRAS = {"step": 3, "note": "größer"}


def job(layout, seed=0, optimizers=pm.optimizer, **changes):
    model = pm.shard_model(
        tiny_gpt2(seed, experts=2, **{"n_layer": 1, "n_embd": 8} | changes), layout
    )
    clip, schedule = (
        pm.ClipGradByGlobalNorm(0.5, layout=layout),
        paddle.optimizer.lr.StepDecay(0.05, 1, 0.8),
    )
    groups = pm.create_param_groups(model, 0.1)
    return model, clip.attach(
        optimizers.AdamW(schedule, epsilon=1e-3, parameters=groups, grad_clip=clip)
    )


def train(model, optimizer, layout, steps):
    for step in steps:
        batch = own_slice(ids(step), layout)
        output = model(batch, labels=batch)
        (output.loss + output.aux_loss).backward()
        pm.sync_gradients(model.parameters(), layout)
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
    return pm.gather_state_dict(model, layout)


def everything(model, optimizer):
    state = {name: each for name, each in optimizer.state_dict().items() if name != "LR_Scheduler"}
    return state_bits(model.state_dict()), state_bits(state), optimizer.get_lr()


def write_sample(folder):
    layout = pm.Layout(tp=2, ep=2)
    model, optimizer = job(layout)
    train(model, optimizer, layout, range(3))
    pm.save_checkpoint(folder, model, optimizer, extras=SAMPLE_EXTRAS)
