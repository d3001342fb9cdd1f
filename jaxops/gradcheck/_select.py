"""Names the leaves of a function's arguments, and picks those that `argnums` and `wrt` ask for."""

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops.gradcheck._report import some


def leaf_paths(f: Callable[..., Any], args: tuple[Any, ...]) -> list[str]:
    """Each leaf's path, from what `f` calls the argument, or from `args[i]` where it does not say."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{i}]" for i in range(len(names), len(args))]
    return [names[keys[0].idx] + jax.tree_util.keystr(keys[1:]) for keys, _ in jax.tree.leaves_with_path(args)]


def select(args: tuple[Any, ...], paths: list[str], positions: Sequence[int], wrt: Any) -> list[bool]:
    """Whether each leaf is in an argument at one of `positions`, and picked by `wrt`."""
    owners = np.array([keys[0].idx for keys, _ in jax.tree.leaves_with_path(args)], int)
    chosen, entries = np.isin(owners, positions), jax.tree.leaves(wrt)
    if wrt is None:
        return chosen.tolist()
    if entries and all(isinstance(entry, str) for entry in entries):
        matches = np.array([[_keys(entry) in _keys(path) for path in paths] for entry in entries], bool) & chosen
        if missing := [entry for entry, row in zip(entries, matches, strict=True) if not row.any()]:
            known = some(np.array(paths)[chosen].tolist())
            raise ValueError(f"check_gradients: wrt={missing[0]!r} is in no path. The paths are {known}")
        return matches.any(axis=0).tolist()
    if not entries or not all(np.shape(entry) == () and np.asarray(entry).dtype == bool for entry in entries):
        raise TypeError("check_gradients: wrt must be a path, a list of paths, or a pytree of True or False")

    readings = set()
    for mask in [tuple(wrt if i == first else False for i in range(len(args))) for first in positions[:1]] + [wrt]:
        with contextlib.suppress(ValueError):  # The mask is not a prefix of the arguments.
            readings.add(tuple((chosen & jax.tree.leaves(jax.tree.broadcast(mask, args))).tolist()))
        if readings and len(positions) == 1:
            break
    if len(readings) != 1:
        fits = "both" if readings else "neither"
        raise ValueError(
            f"check_gradients: the mask in wrt fits {fits} of the first checked argument and the tuple of all "
            "arguments; give it one argument's structure, and name that argument in argnums"
        )
    return list(readings.pop())


def _keys(path: str) -> str:
    """One spelling for `layers[0].bias`, `layers/0/bias` and `['layers'][0]['bias']`, in which keys match whole."""
    return "/" + "/".join(re.findall(r"""[^./\[\]'"]+""", path)) + "/"
