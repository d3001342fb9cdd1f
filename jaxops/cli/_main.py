"""Runs a subcommand, and turns whatever stops it into one line and an exit status."""

import contextlib
import importlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from jaxops.cli import _messages, _parser
from jaxops.cli._messages import log


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `jaxops` command with `argv`, by default the process's arguments, and return its exit status."""
    try:
        args = _parser.parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    with _messages.on_stderr(args.quiet), _interruptible():
        try:
            # Imported only now, so that help and usage errors wait for neither NumPy nor JAX.
            importlib.import_module(f"jaxops.cli._{args.command}").run(args)
            if sys.stdout is not None:
                sys.stdout.flush()
        except KeyboardInterrupt as interrupt:
            log.error("; ".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
            return 128 + _signal_of(interrupt)
        except BrokenPipeError:
            # The reader has had enough, as `head` does.
            _messages.discard_stdout()
            return 141
        except MemoryError as error:
            log.error(f"out of memory ({error})" if str(error) else "out of memory")
            return 1
        except (ValueError, OSError, ImportError, FloatingPointError, RuntimeError) as error:
            log.error(str(error))
            return 1
    return 0


def launch() -> NoReturn:
    """Run the command as the whole process."""
    status = main()
    if status - 128 in (signal.SIGINT, signal.SIGTERM):
        # XLA may still be compiling in a thread, which would crash as Python shuts down. Dying of the signal skips
        # that, and also tells a calling shell to stop its loop.
        signal.signal(status - 128, signal.SIG_DFL)
        signal.raise_signal(status - 128)
    sys.exit(status)


class _Terminated(KeyboardInterrupt):
    pass


def _signal_of(interrupt: KeyboardInterrupt) -> int:
    return signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Treat SIGTERM, with which schedulers end a job, as Ctrl-C, and let neither get lost."""
    usual_hook = sys.unraisablehook

    def stop(*_: object) -> None:
        raise _Terminated

    def send_again(lost: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception that is raised inside a garbage collector's callback, and JAX has one.
        if isinstance(lost.exc_value, KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [_signal_of(lost.exc_value)]).start()
        else:
            usual_hook(lost)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
            stack.callback(setattr, sys, "unraisablehook", usual_hook)
            sys.unraisablehook = send_again
        yield
