"""Turns a signature and a docstring into a public op, and derives its `_bp` from both."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar, Unpack, cast

from jax import Array

from jaxops._core import docstrings
from jaxops._core.eager import remembering
from jaxops._core.op import Extras, Op
from jaxops._core.plan import Method, Plan, Tree
from jaxops._core.roles import Captured, Labels, Role, Values
from jaxops._core.validate import ArrayLike

F = TypeVar("F", bound=Callable[..., object])

OPS: dict[str, Op] = {}
# The public functions by name: those of `OPS`, and their `_bp`.
FUNCTIONS: dict[str, Callable[..., Tree]] = {}


class Declaration(Protocol):
    """A decorator that leaves the type of a function as it is."""

    def __call__(self, declared: F, /) -> F: ...


def op(plan: Callable[..., Plan], method: Method, inputs: Mapping[str, Role], **extras: Unpack[Extras]) -> Declaration:
    """Declare the decorated function, whose body is just its docstring, to be an op with these parts; see `Op`.

    Its parameters other than `inputs` are static options. If the method has a rule, `NAME_bp` takes the same parameters
    with `grad` after the leading arrays, and a docstring that follows from the op's; see `docstrings.of_bp`.
    """

    def declare(declared: F) -> F:
        name, signature = declared.__name__, inspect.signature(declared)
        OPS[name] = core = Op(name, plan, method, inputs, extras)
        names = tuple(signature.parameters)
        defaults = {key: parameter.default for key, parameter in signature.parameters.items()}

        def bind(args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Any]:
            declared(*args, **kwargs)  # Python's own check of the call, at a tenth of the cost of `signature.bind`
            arguments = defaults | kwargs
            arguments.update(zip(names, args, strict=False))
            return arguments

        @functools.wraps(declared)
        def function(*args: object, **kwargs: object) -> Tree:
            return core(bind(args, kwargs))

        def is_routine(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
            return core.is_routine(bind(args, kwargs))

        converters = core.converters(bp=False)
        FUNCTIONS[name] = function if core.reads_values else remembering(function, converters, is_routine)
        if method.rule is not None:
            FUNCTIONS[f"{name}_bp"] = _bp(core, signature, declared.__doc__, bind)
        return cast(F, FUNCTIONS[name])

    return declare


def _bp(core: Op, signature: inspect.Signature, doc: str | None, bind: Callable[..., dict[str, Any]]) -> Callable:
    parameters, implied = list(signature.parameters.values()), core.extras.get("implied", {})
    arrays = {key: role for key, role in core.inputs.items() if not isinstance(role, Captured)}
    leading = list(itertools.takewhile(lambda p: p.name in arrays and p.kind != p.KEYWORD_ONLY, parameters))
    count, positions = len(leading), {p.name: i for i, p in enumerate(parameters) if p.name in implied}

    def split(args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[dict[str, Any], object]:
        """The op's arguments, and `grad`."""
        if (len(args) > count) == ("grad" in kwargs):
            raise TypeError(f"{core.name}_bp: grad must be given once, after {', '.join(p.name for p in leading)}")
        kwargs = dict(kwargs)
        grad = args[count] if len(args) > count else kwargs.pop("grad")
        args = args[:count] + args[count + 1 :]
        for option, position in positions.items():
            if len(args) <= position:
                kwargs.setdefault(option, None)
        return bind(args, kwargs), grad

    def function(*args: object, **kwargs: object) -> Tree:
        return core.bp(*split(args, kwargs))

    def is_routine(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
        return core.is_routine(split(args, kwargs)[0] | dict.fromkeys(implied, 0))

    several = "grad" in core.extras
    upstream = ArrayLike | tuple[ArrayLike | None, ...] if several else ArrayLike
    values = {key: role for key, role in arrays.items() if isinstance(role, Values)}
    gradients = [Array | None if role.optional or isinstance(role, Labels) else Array for role in values.values()]
    function.__signature__ = own = inspect.Signature(  # type: ignore[attr-defined]
        [
            *(p.replace(default=p.empty) for p in leading),
            inspect.Parameter("grad", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=upstream),
            *(
                p.replace(default=None, annotation=p.annotation | None) if p.name in implied else p
                for p in parameters[count:]
            ),
        ],
        return_annotation=gradients[0] if len(gradients) == 1 else tuple[*gradients],  # type: ignore[valid-type]
    )
    function.__name__ = function.__qualname__ = f"{core.name}_bp"
    function.__module__, function.__doc__ = "jaxops", doc and docstrings.of_bp(core, own, values, inspect.cleandoc(doc))
    converters = core.converters(bp=True)
    if core.reads_values or len(converters) <= count:  # or an optional array stands before `grad`
        return function
    return remembering(function, converters, is_routine)
