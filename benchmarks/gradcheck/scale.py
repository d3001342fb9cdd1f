"""Times the checker on large inputs, compilation included: python -m benchmarks.gradcheck.scale"""

import time

import jax.numpy as jnp

from benchmarks.gradcheck.cases import Case, network, network_loss, normal, with_rule
from jaxops.gradcheck import check_gradients

WRONG = 765_432


def _one_wrong(x, grad):
    return (grad * jnp.cos(x)).at[WRONG].multiply(1.01)


CASES = [
    Case("sin of a million, one element off by 1%", with_rule(jnp.sin, _one_wrong), normal(10**6)),
    Case("the same, summed to a scalar", with_rule(lambda x: jnp.sin(x).sum(), _one_wrong), normal(10**6)),
    Case("sin of a million, correct", jnp.sin, normal(10**6)),
    Case("relu network, 101,770 parameters, batch 128", lambda p: network_loss(p, batch=128), network(784, 128, 10)),
]


def main() -> None:
    print("| Function | Verdict | Seconds |\n|---|---|---|")
    for case in CASES:
        argument = case.argument(0)
        start = time.perf_counter()
        report = check_gradients(case.f, argument)
        seconds = time.perf_counter() - start
        located = "".join(f" at index {failure.index[0]:,}" for failure in report.failures if failure.index)
        print(f"| {case.name} | {report.status}{located} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
