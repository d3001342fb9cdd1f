"""Runs each tool on a program, and reads from its message the first line of that program that it names."""

import contextlib
import io
import re
import traceback
from collections.abc import Iterator

import jax
from jax.experimental import checkify

import jaxops
from benchmarks.gradcheck.planted.planting import Program


def first_line(message: str, program: Program) -> int | None:
    named = re.search(rf"\b{re.escape(program.path.name)}:(\d+)", message)
    return named and int(named[1])


def locate_nan(program: Program) -> str:
    """What it prints, or nothing if it raises no alarm."""
    origin = jaxops.locate_nan(program.loss, *program.args, argnums=0)
    return "" if origin is None else str(origin)


def check_gradients(program: Program) -> str:
    """What it prints, or nothing if the check passes."""
    report = jaxops.check_gradients(program.loss, *program.args, argnums=0)
    return "" if report else str(report)


def _innermost(trace, program: Program) -> int | None:
    lines = [line for frame, line in traceback.walk_tb(trace) if frame.f_code.co_filename == str(program.path)]
    return lines[-1] if lines else None


def debug_nans(program: Program) -> Iterator[int | None]:
    """The lines named with `jit` on and off, and with `jax_debug_infs` off and on.

    Each error gives the line in its message, and the innermost one in its traceback and in that of each cause. For the
    backward pass, a cause holds the place of the forward op.
    """
    for eager, infs in ((True, False), (True, True), (False, False), (False, True)):
        try:
            with (
                jax.disable_jit(eager),
                jax.debug_nans(True),
                jax.debug_infs(infs),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                jax.block_until_ready(jax.value_and_grad(program.loss)(*program.args))
        except Exception as raised:
            if "FloatingPointError" not in type(raised).__name__:  # JAX lets a private kind of it escape too.
                raise
            error = raised
            while error:
                yield from (first_line(str(error), program), _innermost(error.__traceback__, program))
                error = error.__cause__ or error.__context__


def checkified(program: Program) -> Iterator[int | None]:
    """The innermost line in the traceback of its error, with checks for NaN alone and with those for division too."""
    for errors in (checkify.nan_checks, checkify.float_checks):
        error, _ = jax.jit(checkify.checkify(jax.value_and_grad(program.loss), errors))(*program.args)
        if found := error.get_exception():
            yield _innermost(found.traceback_info.as_python_traceback(), program)
