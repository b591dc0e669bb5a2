"""The operators, sizes and device calls that fleet and PaddleFormers have only for accelerators."""

import paddle
import paddle.distributed as dist
from paddle import _C_ops
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.nn import functional


def _own_columns(tensor, rank, ranks, *_):
    return paddle.split(tensor, ranks, -1)[rank].clone()


def _all_columns(tensor, rank, ranks, group_id, *_):
    pieces = []
    dist.all_gather(pieces, tensor.detach().contiguous(), dist.get_group(group_id))
    pieces[rank] = tensor  # through which backward goes
    return paddle.concat(pieces, -1)


def _cross_entropy(logits, labels, ignored, group_id, rank, ranks):
    whole = _all_columns(logits, rank, ranks, group_id)
    losses = functional.cross_entropy(whole, labels, ignore_index=ignored, reduction="none")
    return _own_columns(functional.softmax(whole), rank, ranks), losses


def enable():
    _C_ops.c_identity = lambda tensor, *_: tensor.clone()
    _C_ops.c_split, _C_ops.c_concat = _own_columns, _all_columns
    _C_ops.c_softmax_with_cross_entropy = _cross_entropy
    dist.ParallelEnv._device_id = 0
    paddle.Tensor.cuda = lambda tensor, *_, **__: tensor
    paddle.device.cuda.empty_cache = lambda: None
    tensor_fusion_helper.alignment["cpu"] = 256
    tensor_fusion_helper.get_current_device_type = lambda: "cpu"
    tensor_parallel.broadcast_input_data = lambda _, *inputs, **options: (inputs, options)
