"""PaddleFormers' Llama in its trainer, with the mixin, against plain Paddle in one process."""

import functools

import numpy as np
import paddle
import pytest

from support import ranks
from support.fleet_models import own_part, start_of
from support.runs import Run, assert_follows
from support.tensors import tensor, values
from support.trainers import arguments, mixed, with_paddleformers

pytestmark = [*with_paddleformers, pytest.mark.ranks(4, "trainer")]
STEPS, BATCH, LIMIT, RATE, EPSILON = 3, 4, 0.5, 0.2, 0.1
TP, PP = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
ZERO = {"sharding": "stage1", "sharding_parallel_size": 2, "split_param": False}
SPLIT = ZERO | {"split_param": True}


def llama(settings=None):
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLM, LlamaForCausalLMPipe

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "head_dim": 4}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, tie_word_embeddings=True, fuse_rms_norm=False, use_cache=False)
    config._attn_implementation = "eager"
    if settings is not None:
        for name in (*TP, *PP, "tensor_parallel_rank"):
            setattr(config, name, getattr(settings, name))
    is_cut = settings is not None and settings.pipeline_model_parallel_size > 1
    return (LlamaForCausalLMPipe if is_cut else LlamaForCausalLM)(config)


def by_name(model):
    weights = model.state_dict().items()
    return {name.replace("lm_head", "model.embed_tokens"): each for name, each in weights}


def tokens():
    """Every step has them all, so it does not matter how the trainer deals them out."""
    ids = np.random.default_rng(0).integers(
        1, 32, size=(BATCH, 9)
    )  # 0 is padding, but not under tp
    return {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}


@functools.cache
def one_process():
    ranks.forget_fleet()
    model, norms = llama(), []
    for name, each in by_name(model).items():
        each.set_value(tensor(start_of(name, each.shape) / (1 if "norm" in name else 2)))
    start = {name: values(each) for name, each in by_name(model).items()}
    options = {"epsilon": EPSILON, "grad_clip": paddle.nn.ClipGradByGlobalNorm(LIMIT)}
    optimizer = paddle.optimizer.AdamW(
        RATE, parameters=model.parameters(), weight_decay=0.0, **options
    )
    for _ in range(STEPS):
        model(**{name: paddle.to_tensor(each) for name, each in tokens().items()})[0].backward()
        norms.append(np.sqrt(sum(np.sum(values(each.grad) ** 2) for each in model.parameters())))
        optimizer.step()
        optimizer.clear_grad()
    return Run(norms, {name: values(each) for name, each in by_name(model).items()}), start


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        *((each, "bfloat16") for each in (TP, TP | PP, PP | ZERO, PP | SPLIT, TP | SPLIT)),
        (TP, "float16"),
        (TP | SPLIT, "float16"),
        (PP | SPLIT, "float16"),
    ],
    ids=str,
)
def test_it_follows_one_process(shared_path, layout, dtype):
    from paddleformers.trainer import TrainerCallback

    class NoteNorm(TrainerCallback):
        def on_step_end(self, *_, **__):
            norms.append(trainer.global_norm_clip.last_norm)

    (expected_norms, end), start = one_process()
    options = {"max_steps": STEPS, "max_grad_norm": LIMIT, "adam_epsilon": EPSILON}
    options |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "weight_decay": 0.0}
    shares = 4 // 2 ** len(layout.keys() & {*TP, *PP})
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH // shares}
    options |= {"bf16" if dtype == "bfloat16" else "fp16": True, "fp16_opt_level": "O2"}
    options |= {"amp_master_grad": True, "scale_loss": 256}
    settings, norms = arguments(shared_path, **layout | options), []
    model = llama(settings)
    own = by_name(model)
    start, end = ({n: own_part(each[n], w) for n, w in own.items()} for each in (start, end))
    for name, weight in own.items():
        weight.set_value(tensor(start[name]))
    data = [{name: each[row] for name, each in tokens().items()} for row in range(BATCH)]
    if PP.keys() <= layout.keys():  # where the model makes no causal mask of its own
        data = [each | {"attention_mask": np.tri(8, dtype="int64")[None]} for each in data]
    trainer = mixed()(model, args=settings, train_dataset=data, callbacks=[NoteNorm()])
    trainer.train()
    run = Run(norms, {name: values(each) for name, each in own.items()})
    assert_follows(run, Run(expected_norms, end), start, dtype)
