"""The operators, sizes and device calls that fleet and PaddleFormers have only for accelerators."""

import paddle
import paddle.distributed as dist
from paddle import _C_ops
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_storage import ParamStorage
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.distributed.sharding import group_sharded
from paddle.nn import functional


def _own_columns(tensor, rank, ranks, *_):
    return paddle.split(tensor, ranks, -1)[rank].clone()


def _all_columns(tensor, rank, ranks, group_id, *_):
    pieces = []
    dist.all_gather(pieces, tensor.detach().contiguous(), dist.get_group(group_id))
    pieces[rank] = tensor  # through which backward goes
    return paddle.concat(pieces, -1)


def _own_rows(table, ids, start, _):
    """The CPU has this operator, but its backward writes past the end of a half type."""
    is_here = (ids >= start) & (ids < start + table.shape[0])
    with paddle.amp.auto_cast(False, level="O0", dtype=amp_global_state().amp_dtype):
        rows = functional.embedding((ids - start) * is_here.astype(ids.dtype), table)
        return rows * is_here.astype(table.dtype).unsqueeze(-1)


def _cross_entropy(logits, labels, ignored, group_id, rank, ranks):
    whole = _all_columns(logits, rank, ranks, group_id)
    losses = functional.cross_entropy(whole, labels, ignore_index=ignored, reduction="none")
    return _own_columns(functional.softmax(whole), rank, ranks), losses


class _Except:
    """A module, but for some of its names."""

    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _let_later_zero_stages_run():
    devices = _Except(paddle.device, get_all_custom_device_type=lambda: ["cpu"])
    for module in (group_sharded, group_sharded_optimizer_stage2):
        module.paddle = _Except(paddle, get_device=lambda: "cpu:0", device=devices)
    for module in (group_sharded_optimizer_stage2, group_sharded_stage3):
        module.core = _Except(paddle.base.core, is_compiled_with_cuda=lambda: True)
        module.alignment["cpu"] = 256


def enable():
    _let_later_zero_stages_run()
    _C_ops.c_identity = lambda tensor, *_: tensor.clone()
    _C_ops.c_split, _C_ops.c_concat = _own_columns, _all_columns
    _C_ops.c_softmax_with_cross_entropy = _cross_entropy
    _C_ops.c_embedding = _own_rows
    add = ParamStorage.add_rank_params  # which would move the buffer to a GPU
    ParamStorage.add_rank_params = lambda *given, **_: add(*given[:3], convert_gpu=False)
    dist.ParallelEnv._device_id = 0
    paddle.Tensor.cuda = lambda tensor, *_, **__: tensor
    paddle.device.cuda.empty_cache = lambda: None
    tensor_fusion_helper.alignment["cpu"] = 256
    tensor_fusion_helper.get_current_device_type = lambda: "cpu"
    tensor_parallel.broadcast_input_data = lambda _, *inputs, **options: (inputs, options)
