"""Gradient descent."""

from paddle_moe import ops
from paddle_moe.optimizer.rules.rule import Rule


class SGDRule(Rule):
    kernel = ops.UpdateRule.SGD
    op_name = "paddle_moe_sgd"
