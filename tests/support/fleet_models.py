"""A language model of fleet's own layers, with a tied embedding, and the same in plain layers."""

import functools
from zlib import crc32

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_moe as pm
from support import ranks
from support.runs import Run, casting, step_and_clear
from support.tensors import tensor, values

VOCABULARY, WIDTH, BLOCKS, STEPS, LIMIT = 16, 8, 8, 3, 0.1
BATCH, MICRO_BATCHES = 8, 4
# A large epsilon, or Adam would hide the clip's factor and blow up the rounding of tiny gradients.
ADAM = {"learning_rate": 1.0, "epsilon": 0.1, "weight_decay": 0.0, "multi_precision": True}


def tp_group():
    return fleet.get_hybrid_communicate_group().get_model_parallel_group()


def start_of(name, shape):
    return np.random.default_rng(crc32(name.encode())).normal(
        name.endswith("norm.weight"), 0.3, shape
    )


def own_part(whole, weight):
    """Of a whole array, what this rank's weight stands for."""
    for axis in np.flatnonzero(np.array(whole.shape) != np.array(weight.shape)):
        return np.split(whole, tp_group().nranks, axis)[tp_group().rank]
    return whole


def _fill(layer, label, shapes):
    for name, weight in layer.named_parameters():
        weight.label = f"{label}.{name}"
        whole = start_of(weight.label, shapes.get(name, weight.shape))
        weight.set_value(tensor(own_part(whole, weight)))


class Table(nn.Layer):
    def __init__(self, is_parallel=True, label="table"):
        super().__init__()
        kind = meta_parallel.VocabParallelEmbedding if is_parallel else nn.Embedding
        self.is_split, self.rows = is_parallel and tp_group().nranks > 1, kind(VOCABULARY, WIDTH)
        _fill(self, label, {"rows.weight": (VOCABULARY, WIDTH)})

    @property
    def table(self):
        return self.rows.weight

    def forward(self, ids):
        return self.rows(ids).astype(self.table.dtype)

    def logits(self, x):
        x = mp_ops._c_identity(x, tp_group()) if self.is_split else x
        return x @ self.table.T  # whose gradient is strided


class Block(nn.Layer):
    def __init__(self, index, is_parallel=True):
        super().__init__()
        self.norm, inner = nn.LayerNorm(WIDTH), 2 * WIDTH
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        if is_parallel:
            self.up = meta_parallel.ColumnParallelLinear(
                WIDTH, inner, None, True, gather_output=False
            )
            self.down = meta_parallel.RowParallelLinear(inner, WIDTH, input_is_parallel=True)
        _fill(
            self,
            index,
            {"up.weight": (WIDTH, inner), "up.bias": inner, "down.weight": (inner, WIDTH)},
        )

    def forward(self, x):
        return x + self.down(paddle.tanh(self.up(self.norm(x)))) / 4


def loss_of(logits, labels):
    is_split = logits.shape[-1] < VOCABULARY
    kind = (
        meta_parallel.ParallelCrossEntropy() if is_split else nn.CrossEntropyLoss(reduction="none")
    )
    with paddle.amp.auto_cast(enable=False):
        return kind(logits.astype("float32"), labels.unsqueeze(-1)).mean()


class Whole(nn.Layer):
    def __init__(self, is_parallel):
        super().__init__()
        self.table = Table(is_parallel)
        self.blocks = nn.Sequential(*(Block(index, is_parallel) for index in range(BLOCKS)))

    def forward(self, ids, labels):
        return loss_of(self.table.logits(self.blocks(self.table(ids))), labels)


def pipeline(chunks=1, middle=()):
    """`middle` stands between the blocks."""
    blocks = [LayerDesc(Block, index) for index in range(BLOCKS)]
    first, last = (SharedLayerDesc("table", Table, each, "table") for each in (None, Table.logits))
    return PipelineLayer(
        [first, *blocks[:3], *middle, *blocks[3:], last],
        topology=fleet.get_hybrid_communicate_group().topology(),
        loss_fn=loss_of,
        seg_method="layer:Block",
        num_virtual_pipeline_stages=chunks,
    )


def batch_of(step, rank=0, of=1):
    ids = np.split(np.random.default_rng(step).integers(VOCABULARY, size=(BATCH, 7)), of)[rank]
    return [paddle.to_tensor(ids[:, :-1]), paddle.to_tensor(ids[:, 1:])]


@functools.cache
def one_process():
    """In float32, with stock Paddle. Also gives the weights that it starts from."""
    model, norms = Whole(is_parallel=False), []
    start = {each.label: values(each) for each in model.parameters()}
    clip = nn.ClipGradByGlobalNorm(LIMIT)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=clip, **ADAM)
    for step in range(STEPS):
        model(*batch_of(step)).backward()
        norms.append(np.sqrt(sum(np.sum(values(each.grad) ** 2) for each in model.parameters())))
        optimizer.step()
        optimizer.clear_grad()
    return Run(norms, {each.label: values(each) for each in model.parameters()}), start


class Job:
    """As fleet's users write it: a half type comes with O2 and `main_grad`."""

    def __init__(self, dtype="float32", chunks=1, middle=(), settings=None, **degrees):
        shares = 4 // degrees.get("mp_degree", 1) // degrees.get("pp_degree", 1)
        sizes = {
            "accumulate_steps": MICRO_BATCHES,
            "micro_batch_size": BATCH // MICRO_BATCHES // shares,
        }
        settings = {"pipeline_configs": sizes} | (settings or {})
        self.layout, self.dtype = ranks.init_fleet(settings=settings, **degrees), dtype
        self.layers = pipeline(chunks, middle) if self.layout.pp > 1 else Whole(is_parallel=True)
        self.level, self.scaler = None if dtype == "float32" else "O2", None
        if self.level:
            paddle.amp.decorate(self.layers, level="O2", dtype=dtype)
            mix_precision_utils.MixPrecisionLayer(self.layers, dtype)
        if dtype == "float16":
            self.scaler = fleet.distributed_scaler(paddle.amp.GradScaler(init_loss_scaling=256))
        self.model = fleet.distributed_model(self.layers)

    def with_optimizer(self, optimizers=pm.optimizer, clip=None, kind="AdamW", **options):
        self.clip = clip or pm.ClipGradByGlobalNorm(LIMIT, verify=True)
        made = getattr(optimizers, kind)(
            parameters=self.layers.parameters(), grad_clip=self.clip, **ADAM, **options
        )
        made = mix_precision_utils.MixPrecisionOptimizer(made) if self.level else made
        self.optimizer = fleet.distributed_optimizer(made)
        return self

    def backward(self, step):
        batch = batch_of(step, self.layout.dp_rank, self.layout.dp)
        with casting(self.level, self.dtype):
            if self.layout.pp > 1:
                return self.model.forward_backward_pipeline(batch, self.scaler)
            loss = self.model(*batch)
        return (self.scaler.scale(loss) if self.scaler else loss).backward()

    def step_by_hand(self, step):
        self.backward(step)
        step_and_clear(self.optimizer, self.scaler)

    def step(self, step):
        if self.layout.pp == 1:
            return self.step_by_hand(step)
        batch = batch_of(step, self.layout.dp_rank, self.layout.dp)
        with casting(self.level, self.dtype):
            return self.model.train_batch(batch, self.optimizer, scaler=self.scaler)

    def weights(self):
        return {each.label: values(each) for each in self.layers.parameters()}

    def run(self, step=None, steps=range(STEPS)):
        norms = [((step or self.step)(each), self.clip.last_norm)[1] for each in steps]
        return Run(norms, self.weights())

    def expected(self):
        """This rank's part of the run in one process, and of its start."""
        (norms, end), start = one_process()
        end, start = (
            {p.label: own_part(each[p.label], p) for p in self.layers.parameters()}
            for each in (end, start)
        )
        return Run(norms, end), start, self.dtype
