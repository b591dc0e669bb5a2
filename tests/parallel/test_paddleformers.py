"""Optional: runs where paddleformers 1.2 is installed."""

import importlib.util

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_moe as pm
from support import ranks
from support.tensors import parameter, values

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("paddleformers"), reason="needs paddleformers"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """The trainer waits for its device, which raises where that is the CPU."""
    monkeypatch.setattr(paddle.device, "synchronize", lambda *_: None)


class Model(paddle.nn.Layer):
    """Its gradient is always [3] and [4]."""

    def __init__(self):
        super().__init__()
        self.first, self.second = parameter(weight=[0]), parameter(weight=[0])

    def forward(self, x, labels=None):
        return ((3 * self.first + 4 * self.second) * x).mean()


class Ones(paddle.io.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"x": np.ones(1, "float32"), "labels": np.ones(1, "float32")}


def train(folder, optimizers, **options):
    from paddleformers.trainer import Trainer, TrainingArguments

    arguments = TrainingArguments(
        str(folder),
        device="cpu",
        max_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        amp_master_grad=False,
        gradient_accumulation_steps=2,
        per_device_train_batch_size=1,
        **options,
    )
    model, clip = Model(), pm.ClipGradByGlobalNorm(arguments.max_grad_norm)

    class OurTrainer(Trainer):
        def create_optimizer(self, lr_scheduler=None):
            self.optimizer = optimizers.SGD(1.0, self.model.parameters(), grad_clip=clip)
            if options:  # as amp_master_grad would, which the trainer's sharding counts on
                mix_precision_utils.MixPrecisionLayer(self.model, dtype="bfloat16")
                self.optimizer = mix_precision_utils.MixPrecisionOptimizer(self.optimizer)
            return self.optimizer

    trainer = OurTrainer(model, args=arguments, train_dataset=Ones())
    trainer.train()
    assert clip.last_norm == 5
    assert [values(each)[0] for each in model.parameters()] == pytest.approx([-1.2, -1.6])
    return trainer


@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
def test_the_trainer(tmp_path, optimizers):
    train(tmp_path, optimizers)


@pytest.mark.ranks(2, "paddleformers")
def test_the_trainer_with_sharding_logs_the_global_norm(shared_path):
    ranks.init_fleet(sharding_degree=2)  # which the trainer leaves out once ranks have met
    trainer = train(shared_path, pm.optimizer, sharding="stage1", sharding_parallel_size=2)
    assert trainer.global_training_logs["global_norm"] == 5
