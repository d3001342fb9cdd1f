"""Measure what it costs to find a fault in SmolLM2, beside one plain step. Each row runs in a process of its own."""

import argparse
import inspect
import json
import mmap
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import machine, markdown, report
from benchmarks.revision import ROOT
from examples.smollm2 import command, folder, model, plain

NAME, PAGE = "gradcheck.planted.scale", report.PAGES / "debugging.md"
HEAD = markdown.head(["Work", "Seconds", "Peak MB", "Peak / the step's", "First line named"])


def overflowing_silu(x):
    odds = jnp.exp(4 * x)  # planted
    return x * (odds / (1 + odds))


def rooted_silu(x):
    room = jnp.maximum(8 - x, 0)
    root = jnp.sqrt(room)  # planted
    return jax.nn.silu(x) + root / 1000


@jax.custom_vjp
def _silu(x):
    return x * jax.nn.sigmoid(x)


def _silu_backward(x, grad):  # planted
    return (grad * jax.nn.sigmoid(x),)  # planted


_silu.defvjp(lambda x: (_silu(x), x), _silu_backward)


def misruled_silu(x):
    return _silu(x)  # planted


def step(loss: Callable, *args) -> str:
    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(*args))
    return ""


class Work(NamedTuple):
    tool: Callable
    silu: Callable  # stands in for the model's
    culprits: tuple[Callable, ...] = ()  # whose marked lines are right to name


WORK = {
    "The plain step": Work(step, plain.silu),
    "`locate_nan`, no fault": Work(jaxops.locate_nan, plain.silu),
    "`locate_nan`, an overflow in the forward pass": Work(jaxops.locate_nan, overflowing_silu, (overflowing_silu,)),
    "`locate_nan`, a NaN born in the backward pass": Work(jaxops.locate_nan, rooted_silu, (rooted_silu,)),
    "`check_gradients`, a rule that drops a term": Work(
        jaxops.check_gradients, misruled_silu, (misruled_silu, _silu_backward)
    ),
}


def verdict(work: Work, message: str) -> str:
    """Whether the first line that the message names, in this file or in the model's, is a marked one."""
    if not work.culprits:
        return "WRONG" if message else "none"
    sources = (inspect.getsourcelines(function) for function in work.culprits)
    right = {f"scale.py:{i}" for lines, first in sources for i, line in enumerate(lines, first) if "# planted" in line}
    named = re.search(r"\b(scale|model|plain)\.py:\d+", message)
    return "right" if named and named[0] in right else "WRONG"


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _measure(work: Work, name: str, length: int) -> dict:
    """The memory is sampled, since the peak that the system records may be that of loading the weights."""
    config, weights, tokenizer, _ = folder.load(name)
    tokens = np.array(tokenizer.encode((ROOT / "LICENSE").read_text("utf-8")).ids)
    tokens = jnp.asarray(np.resize(tokens, (1, length + 1)))
    ops = SimpleNamespace(**vars(plain) | {"silu": work.silu})

    def loss(weights, tokens):
        features = model.features(config, weights, tokens[:, :-1], ops=ops)
        return -plain.linear_log_probs(features, weights.words, tokens[:, 1:], transposed=True).log_probs.mean()

    jax.block_until_ready(weights)
    done, peak = threading.Event(), [_resident()]

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], _resident())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    found = work.tool(loss, weights, tokens)
    seconds = time.perf_counter() - start
    done.set()
    return {"seconds": seconds, "megabytes": peak[0] / 1e6, "message": "" if found is None else str(found)}


def _apart(title: str, args: argparse.Namespace) -> dict:
    options = ["--model", args.model, "--tokens", str(args.tokens), "--worker", title]
    run = partial(subprocess.run, cwd=ROOT, env=machine.environment(False), stdout=subprocess.PIPE, check=True)
    return json.loads(run([sys.executable, "-m", f"benchmarks.{NAME}", *options]).stdout.splitlines()[-1])


def main(argv: Sequence[str]) -> int:
    parser = command.parser(__doc__)
    parser.prog = f"python -m benchmarks {NAME}"
    parser.add_argument("--tokens", type=int, default=128, help="the length of the text (%(default)s)")
    parser.add_argument("--only", default="", metavar="TEXT", help="the step, and the rows whose titles hold this")
    parser.add_argument("--print", action="store_true", help="write no page")
    parser.add_argument("--worker", choices=WORK, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error(f"--tokens must be 1 or more, got {args.tokens}")
    if sys.platform != "linux":
        parser.error(f"the memory is read from Linux's /proc, but this is {sys.platform}")
    if args.worker:
        print(json.dumps(_measure(WORK[args.worker], args.model, args.tokens)))
        return 0
    if not any(args.only in title for title in WORK):
        parser.error(f"--only must be part of one of {list(WORK)}, got {args.only!r}")
    rows, least = {}, None
    for title, work in WORK.items():
        if work.tool is step or args.only in title:
            seconds, peak, message = _apart(title, args).values()
            least = least or peak
            sizes = markdown.amount(seconds), markdown.megabytes(peak), markdown.ratio(peak / least)
            rows[title] = [*sizes, verdict(work, message)]
            print(markdown.row([title, *rows[title]]), message, sep="\n", flush=True)
    words = (
        f"Measured by `python -m benchmarks {NAME}` on {machine.hardware()}, with JAX {jax.__version__}.\n"
        f"The model is `{args.model}` in float32, on {args.tokens} tokens."
    )
    if not args.print:
        report.publish(PAGE, NAME, words, HEAD, dict.fromkeys(WORK) | rows, lambda _: "")
    return int(any(cells[-1] == "WRONG" for cells in rows.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
