"""Finds the convolutions that XLA's CPU backend runs badly."""

from collections.abc import Iterator
from functools import partial

from jax import Array

from jaxops._core.backend import ByBackend
from jaxops._core.dtypes import FLOAT
from jaxops.ops.conv import conv_general_dilated
from jaxops.rewrite._graph import Graph, Node
from jaxops.rewrite._match import Match, Pattern, need
from jaxops.rewrite._views import Get

_OPTIONS = (
    "window_strides",
    "padding",
    "lhs_dilation",
    "rhs_dilation",
    "dimension_numbers",
    "feature_group_count",
    "precision",
    "preferred_element_type",
)
_UNPAID = ByBackend[str | None](cpu=None, accelerator="XLA runs it as fast")


def patterns(graph: Graph) -> Iterator[Pattern]:
    for node in graph.nodes:
        is_convolution = node.op == "conv_general_dilated" and node in graph.live and len(node.shape) > 2
        if is_convolution and all(x.dtype in FLOAT.members for x in (node, *node.inputs)):
            yield Pattern(f"{_form(node)} convolution", node, partial(_match, node))


def _form(node: Node) -> str:
    params, kernel = node.params, node.inputs[1]
    _, inputs, *taps = (kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec)
    if params["feature_group_count"] > 1:
        return "depthwise" if inputs == 1 else "grouped"
    if max(params["lhs_dilation"]) > 1:
        return "transposed"
    return "pointwise" if max(taps) == 1 else "dense"


def _match(node: Node) -> Match:
    need(node.params["batch_group_count"] == 1, "it cuts its batch into groups, which jaxops runs no faster")

    def build(get: Get) -> list[Array]:
        x, kernel = map(get, node.inputs)
        return [conv_general_dilated(x, kernel, **{key: node.params[key] for key in _OPTIONS})]

    return Match("conv_general_dilated", [node], node.inputs, build, unpaid=_UNPAID)
