"""The `_bp` of an op: the pullback of its body, under a signature and a docstring that follow from the op's."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._core import check, docstrings, tracing
from jaxops._core.autodiff import Optionals, cast_like
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import CACHE, FLOAT, is_float
from jaxops._core.frame import Frame
from jaxops._core.op import Call, Op, op_of
from jaxops._core.program import Program
from jaxops._core.roles import Labels, Number, Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import varying_like


def pullback(
    function: Callable[..., object], *, several: bool = False, **implied: Callable[[Call], object]
) -> Callable[..., Any]:
    """Return `NAME_bp`, which takes the arguments of the op `function`, with `grad` after the leading arrays.

    It gives the gradient of the one argument whose role is `Values`, or a tuple with one for each.

    Args:
        several: Whether the op has several float results, so that `grad` may be a tree like them.
        implied: For an option that the `_bp` may leave out, how to read it from the call, as from the shape of `grad`.
    """
    forward = op_of(function)
    assert forward is not None
    door, upstream = Pullback(forward, implied), Values(FLOAT, tree=several)
    count = len(door.leading)

    def bp(*args: object, **kwargs: object) -> Tree:
        try:
            if (len(args) > count) == ("grad" in kwargs):
                raise TypeError(f"grad must be given once, after {', '.join(p.name for p in door.leading)}")
            grad = args[count] if len(args) > count else kwargs.pop("grad")
            call = door.accept(args[:count] + args[count + 1 :], kwargs)
            call.grad = upstream.accept("grad", grad)
            call.options |= {key: infer(call) for key, infer in implied.items() if call.options[key] is None}
            result = door.host(call, door.run) if door.host else door.run(call)
        except Exception as error:
            check.put_name(door.name, error)
            raise
        if tracing.is_recording():
            tracing.record(door.name, (list(call.arrays.values()), call.grad), result)
        return result

    bp.__name__, bp.__qualname__, bp.__module__ = door.name, door.name, "jaxops"
    vars(bp)["__signature__"] = signature = door.public_signature(several)
    bp.__doc__ = function.__doc__ and docstrings.of_bp(forward, signature, implied, inspect.cleandoc(function.__doc__))
    return bp


class Pullback(Op):
    """The door of a `_bp`. It runs the op's body too, but on floats alone, and backwards."""

    def __init__(self, forward: Op, implied: Mapping[str, object]) -> None:
        self.values = {key: role for key, role in forward.inputs.items() if isinstance(role, Values)}
        floats = {
            key: dataclasses.replace(role, dtypes=FLOAT) for key, role in self.values.items() if role.dtypes != CACHE
        }
        parameters = [
            p.replace(default=None, annotation=p.annotation | None) if key in implied else p
            for key, p in forward.signature.parameters.items()
        ]
        inputs = {**forward.inputs, **floats}
        super().__init__(f"{forward.name}_bp", forward.body, inspect.Signature(parameters), inputs, forward.host)
        self.op_name = forward.name
        arrays = {key for key, role in self.inputs.items() if not isinstance(role, Number)}
        self.leading = list(itertools.takewhile(lambda p: p.name in arrays and p.kind != p.KEYWORD_ONLY, parameters))

    def public_signature(self, several: bool) -> inspect.Signature:
        upstream = ArrayLike | tuple[ArrayLike | None, ...] if several else ArrayLike
        gradients = [
            Array | None if key in self.optional or isinstance(role, Labels) else Array
            for key, role in self.values.items()
        ]
        return inspect.Signature(
            [
                *(p.replace(default=p.empty) for p in self.leading),
                inspect.Parameter("grad", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=upstream),
                *list(self.signature.parameters.values())[len(self.leading) :],
            ],
            return_annotation=gradients[0] if len(gradients) == 1 else tuple[*gradients],  # type: ignore[valid-type]
        )

    def _traced(self, options: dict[str, Any], arrays: dict[str, Tree], grad: Tree) -> tuple[Tree, dict]:
        with (frame := Frame(self.op_name)).entered():
            gradients = self._pulled(frame, options | arrays, grad)
        return gradients, dict.fromkeys(frame.bounds.items())

    def _pulled(self, frame: Frame, arguments: dict[str, Any], grad: Tree) -> Tree:
        """A body that only hands its floats to one method, and returns the results, has that rule for its pullback.

        The rule then runs alone: no kernel is traced in vain, and `grad` is not rounded to the dtype of the result.
        Any other body is differentiated by JAX, which runs the rule of each method.
        """
        frame.held = []
        result = self.body(**arguments)
        held, frame.held = frame.held, None
        values = [jax.tree.map(lambda x: x if is_float(x) else None, arguments[key]) for key in self.values]
        floats, tree = jax.tree.flatten(values)
        if len(held) == 1 and _is_just(held[0], arguments, floats, result):
            program, leaves, _ = held[0]
            found = program.backward(leaves, self._upstream(program.out, program.dtypes, grad))
            by_array = dict(zip((id(x) for x in leaves if is_float(x)), found, strict=True))
            gradients = [by_array[id(x)] for x in floats]
        else:
            outputs, dtypes = jax.tree.map(Output.like, result), [x.dtype for x in jax.tree.leaves(result)]
            grads = {i: x for i, x in enumerate(self._upstream(outputs, dtypes, grad)) if x is not None}

            def wanted(*floats: Array) -> dict[int, Array]:
                given = zip(self.values, jax.tree.unflatten(tree, floats), strict=True)
                results = jax.tree.leaves(self.body(**arguments | {key: x for key, x in given if x is not None}))
                return {i: results[i] for i in grads}

            arrays = jax.tree.leaves([grad, *map(arguments.get, self.inputs)])
            results, pull = jax.vjp(wanted, *map(varying_like(arrays), floats))
            gradients = pull({i: cast_like(grads[i], jax.typeof(x)) for i, x in results.items()})
        by_argument = jax.tree.unflatten(tree, gradients)
        return tuple(by_argument) if len(by_argument) > 1 else by_argument[0]

    def _upstream(self, out: Tree, dtypes: Sequence[np.dtype], grad: Tree) -> Optionals:
        """A gradient, or None, for each `Output` in `out`. `grad` is a tree like it, or like its first entry."""
        outputs, tree = jax.tree.flatten(out)
        floats = [dtype in FLOAT.members and not output.discrete for output, dtype in zip(outputs, dtypes, strict=True)]
        first = out[0] if isinstance(out, tuple) else out
        grads: list[Array | None] | None
        if isinstance(grad, Array) and (isinstance(first, Output) or first is out):
            grads = [grad if i == floats.index(True) else None for i in range(len(floats))]
        else:
            grads = _matched(out, grad) or _matched(first, grad)
            if grads is None:
                raise ValueError(f"grad must be one array or have the structure {tree}, got {jax.tree.structure(grad)}")
            grads += [None] * (len(floats) - len(grads))
        for x, output in zip(grads, outputs, strict=True):
            if x is not None and x.shape != output.kernel_shape:
                check.shape("grad", x, output.shape, f"that of the result of {self.op_name}")
        return grads


def _is_just(held: tuple[Program, list[Array], Tree], arguments: Tree, floats: list[Array], result: Tree) -> bool:
    """Whether a method took only arguments for its floats, each of `floats` once, and its zeros are the `result`."""
    _, leaves, zeros = held
    taken = [id(x) for x in leaves if is_float(x)]
    once = len(set(taken)) == len(taken) and len(set(map(id, floats))) == len(floats)
    return result is zeros and once and set(map(id, floats)) <= set(taken) <= set(map(id, jax.tree.leaves(arguments)))


def _matched(outputs: Tree, grad: Tree) -> list[Array | None] | None:
    """The leaves of `grad`, each an array or None, if it has the structure of `outputs`."""
    leaves: list[Array | None] = []
    try:
        jax.tree.map(lambda _, x: leaves.append(x), outputs, grad)
    except ValueError:
        return None
    return leaves if all(x is None or isinstance(x, Array) for x in leaves) else None
