"""PaddleFormers' trainer on the CPU. It is imported inside the functions, as it may be missing."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_moe.paddleformers import TrainerMixin
from support import ranks
from support.models import randomise
from support.tensors import parameter, values

with_paddleformers = [
    pytest.mark.paddleformers,
    pytest.mark.filterwarnings("ignore", "error:::paddle_moe"),
]
on_the_cpu = [*with_paddleformers, pytest.mark.fake_gpu]
QUIET = {"report_to": [], "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}


def arguments(folder, **options):
    from paddleformers.trainer import TrainingArguments

    defaults = {"device": "cpu", "amp_master_grad": False, "per_device_train_batch_size": 2}
    ranks.forget_fleet()
    # The trainer sets fleet up only if ranks have not met, as they have in an earlier test.
    with mock.patch.object(dist.parallel.parallel_helper, "_is_parallel_ctx_initialized", bool):
        return TrainingArguments(str(folder), **QUIET | defaults | {"sharding": ""} | options)


def mixed(base=None, **attributes):
    from paddleformers.trainer import Trainer

    return type("OurTrainer", (TrainerMixin, base or Trainer), attributes)


def tiny_moe():
    """GPT-OSS, the family with experts that trains on the CPU. Its names are the same each time."""
    from paddleformers.transformers import GptOssConfig, GptOssForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 4, "vocab_size": 32}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = GptOssConfig(**sizes, **counts, num_local_experts=4, num_experts_per_tok=2)
    config.fuse_rms_norm = False
    return randomise(GptOssForCausalLM(config))


class Tokens(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        ids = np.random.default_rng(index).integers(32, size=9)
        return {"input_ids": ids[:-1], "labels": ids[1:]}


class Sum(paddle.nn.Layer):
    """Its weights start at 0, and their gradients are always the numbers given."""

    def __init__(self, *gradients):
        super().__init__()
        self.gradients = gradients
        self.weights = paddle.nn.ParameterList([parameter(weight=[0]) for _ in gradients])

    def forward(self, input_ids, labels=None):
        return sum(g * w for g, w in zip(self.gradients, self.weights, strict=True)).sum()


def weights_of(model):
    return np.concatenate([values(each).ravel() for each in model.parameters()])
