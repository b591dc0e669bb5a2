"""An embedding that stays in its half type, and whose gradient is summed in float32."""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.tensors import HALF_TYPES


# Paddle names parameters after their layer's class, and an optimizer's saved state goes by that.
class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return look_up(ids, self.weight)


def look_up(ids: Tensor, table: Tensor) -> Tensor:
    """The table's rows for the ids.

    Paddle's backward adds up the tokens of a row in the table's type, and bfloat16 stops growing
    at 256. So all tokens of an id pass, in float32, through one of them. That one brings the row
    their whole sum, and the others zeros.
    """
    with without_auto_cast():  # which would cast the whole table to float32
        rows = functional.embedding(ids, table)
        if rows.dtype not in HALF_TYPES or rows.stop_gradient or 0 in ids.shape:
            return rows
        flat, nowhere = ids.flatten(), paddle.zeros(table.shape[:1], "int64")
        token_of_id = paddle.scatter(nowhere, flat, paddle.arange(flat.shape[0]))
        wide = rows.astype("float32").reshape([-1, table.shape[1]])
        shared = functional.embedding(paddle.gather(token_of_id, flat), wide)
        return shared.astype(rows.dtype).reshape(rows.shape)
