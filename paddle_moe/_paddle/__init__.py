"""Wraps Paddle's private API, and hides the differences between its versions."""

import importlib.util
import zlib  # noqa: F401  (before Paddle 2.6, whose own copy breaks a zlib that is loaded later)

if importlib.util.find_spec("paddle") is None:
    raise ImportError(
        "paddle_moe needs Paddle, and does not choose a build for you. "
        "Install paddlepaddle (as the [cpu] extra does) or paddlepaddle-gpu."
    )
