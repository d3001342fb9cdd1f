"""Turns a signature and a docstring into a public op, and derives its `_bp` from both."""

import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar, Unpack, cast

from jax import Array

from jaxops._core.dtypes import FLOAT
from jaxops._core.eager import remembering
from jaxops._core.op import Extras, Op
from jaxops._core.plan import Method, Plan, Tree
from jaxops._core.roles import Captured, Labels, Role, Values
from jaxops._core.validate import ArrayLike

F = TypeVar("F", bound=Callable[..., object])

OPS: dict[str, Op] = {}
# The public functions by name: those of `OPS`, and their `_bp`.
FUNCTIONS: dict[str, Callable[..., Tree]] = {}

_SECTION = re.compile(r"^(\w+):\n((?: .*\n|\n)+)", re.MULTILINE)
_ARGUMENT = re.compile(r"^([\w*, ]+): (.*(?:\n .*)*)", re.MULTILINE)
_EXAMPLE = re.compile(r"^>>> .*(?:\n(?!>>>).+)*", re.MULTILINE)
_WIDTH = 106  # of derived text, which with its indent and the name of an argument then fits 120 columns


class Declaration(Protocol):
    """A decorator that leaves the type of a function as it is."""

    def __call__(self, declared: F, /) -> F: ...


def op(plan: Callable[..., Plan], method: Method, inputs: Mapping[str, Role], **extras: Unpack[Extras]) -> Declaration:
    """Declare the decorated function, whose body is just its docstring, to be an op with these parts; see `Op`.

    Its parameters other than `inputs` are static options. If the method has a rule, `NAME_bp` takes the same parameters
    with `grad` after the leading arrays, and a docstring that follows from the op's; see `_doc_of_bp`.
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
    leading = list(itertools.takewhile(lambda p: p.name in core.inputs and p.kind != p.KEYWORD_ONLY, parameters))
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
    gradients = [Array | None if _may_lack_a_gradient(role) else Array for role in _differentiated(core).values()]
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
    function.__module__, function.__doc__ = "jaxops", doc and _doc_of_bp(core, own, inspect.cleandoc(doc))
    converters = core.converters(bp=True)
    if core.reads_values or len(converters) <= count:  # or an optional array stands before `grad`
        return function
    return remembering(function, converters, is_routine)


def _differentiated(core: Op) -> dict[str, Values]:
    """The parameters whose gradients the `_bp` returns."""
    return {k: role for k, role in core.inputs.items() if isinstance(role, Values) and not isinstance(role, Captured)}


def _may_lack_a_gradient(role: Values) -> bool:
    return role.optional or isinstance(role, Labels)


def sections_of(doc: str) -> dict[str, str]:
    """The sections of a Google-style docstring that `inspect.cleandoc` has been through, by their titles."""
    return {title: textwrap.dedent(text).strip() for title, text in _SECTION.findall(f"{doc}\n")}


def entries_of(section: str) -> dict[str, str]:
    """What a section such as `Args:` says of each name. Several names may share an entry."""
    return {name.lstrip("*"): text for names, text in _ARGUMENT.findall(section) for name in names.split(", ")}


def _doc_of_bp(core: Op, signature: inspect.Signature, doc: str) -> str:
    """The op's `Gradient:` section, its arguments and kinks, and those of its examples that call the `_bp`.

    A paragraph of `Gradient:` that begins "`grad` is" describes that argument, where it is not simply shaped like the
    result. What is returned follows from the roles.
    """
    name, sections, values = core.name, sections_of(doc), _differentiated(core)
    arguments, paragraphs = entries_of(sections.get("Args", "")), []
    arguments["grad"] = f"The upstream gradient: floats in the shape of the result of `{name}`."
    for paragraph in sections["Gradient"].split("\n\n"):
        if paragraph.startswith("`grad` is "):
            arguments["grad"] = _wrapped(f"The upstream gradient: {paragraph.removeprefix('`grad` is ')}", "    ")
        else:
            paragraphs.append(paragraph)
    for key, role in values.items():
        if role.dtypes is not FLOAT and not isinstance(role, Labels):
            arguments[key] = f"As in `{name}`, but only floats."
    for key in core.extras.get("implied", ()):
        arguments[key] = f"As in `{name}`, but by default it follows from the shape of `grad`."
    derived = {
        "Args": "\n".join(f"{key}: {arguments[key]}" for key in signature.parameters if key in arguments),
        "Returns": _wrapped(_returned(values)),
        "Kinks": sections.get("Kinks"),
        "Examples": "\n".join(text for text in _EXAMPLE.findall(sections["Examples"]) if f"{name}_bp" in text),
    }
    paragraphs.append(f"This is the rule of `{name}`. All but `grad` are the arguments of the call to differentiate.")
    leading = itertools.takewhile(lambda key: key != "grad", signature.parameters)
    if any(core.inputs[key].optional for key in leading):
        paragraphs[-1] += "\nGive None for an array before `grad` that the call leaves out."
    paragraphs += [f"{title}:\n{textwrap.indent(text, '    ')}" for title, text in derived.items() if text]
    return "\n\n".join(paragraphs)


def _returned(values: Mapping[str, Values]) -> str:
    if len(values) == 1:
        [(key, role)] = values.items()
        return (
            f"The gradient of `{key}`, with its {'structure, shapes and dtypes' if role.tree else 'shape and dtype'}."
        )
    text = f"A tuple of the gradients of {_listed(values)}, each with the shape and dtype of its argument."
    if optional := [key for key, role in values.items() if role.optional]:
        text += f" That of {_listed(optional, 'or')} is None if the argument is."
    if labels := [key for key, role in values.items() if isinstance(role, Labels)]:
        text += f" That of {_listed(labels, 'or')} is None for integers."
    return text


def _listed(names: Iterable[str], conjunction: str = "and") -> str:
    *first, last = (f"`{name}`" for name in names)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent)
