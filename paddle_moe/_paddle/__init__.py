"""Paddle's private API, and the differences between its versions: a file a subject."""

import importlib.util
import zlib  # noqa: F401  (before Paddle 2.6, whose own copy breaks a zlib that is loaded later)

if importlib.util.find_spec("paddle") is None:
    raise ImportError(
        "paddle_moe needs Paddle, and does not choose a build for you. "
        "Install paddlepaddle (as the [cpu] extra does) or paddlepaddle-gpu."
    )

from paddle_moe._paddle.amp import *  # noqa: F403
from paddle_moe._paddle.declarations import *  # noqa: F403
from paddle_moe._paddle.fleet import *  # noqa: F403
from paddle_moe._paddle.operators import *  # noqa: F403
from paddle_moe._paddle.optimizers import *  # noqa: F403
from paddle_moe._paddle.patches import *  # noqa: F403
from paddle_moe._paddle.pipelines import *  # noqa: F403
from paddle_moe._paddle.runtime import *  # noqa: F403
from paddle_moe._paddle.static import *  # noqa: F403
from paddle_moe._paddle.streams import *  # noqa: F403
from paddle_moe._paddle.tensors import *  # noqa: F403
