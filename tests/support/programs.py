import contextlib

import paddle


@contextlib.contextmanager
def static_program():
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with (
            paddle.static.program_guard(main, startup),
            paddle.static.scope_guard(paddle.static.Scope()),
        ):
            yield main, startup
    finally:
        paddle.disable_static()
