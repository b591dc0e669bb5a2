"""The tolerances within which two ranks' copies of a gradient count as the same."""

from paddle import Tensor

from paddle_moe._paddle.tensors import HALF_TYPES

# Of sums of squares. Atomic adds on a GPU make honest copies differ in their last bits.
TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
# A gradient with less than this share of all squares may be nothing but rounding.
NOISE = {TOLERANCE: 1e-12, HALF_TOLERANCE: 1e-6}

REMEDY = (
    "If the weight is split over tp, mark it is_distributed, or is_expert if it is an expert's. If "
    "each rank applies it to its own heads or tokens, mark it sequence_parallel."
)


def tolerance_for(*tensors: Tensor | None) -> float:
    """The tolerance for the types of a parameter and its gradient."""
    is_half = any(getattr(each, "dtype", None) in HALF_TYPES for each in tensors)
    return HALF_TOLERANCE if is_half else TOLERANCE
