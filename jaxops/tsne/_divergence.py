"""The loss of t-SNE as an op, on the arrays of an `Affinities`."""

from functools import partial

from jax import Array

from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Integer, Values
from jaxops._core.shapes import Output
from jaxops.backward import kl as backward
from jaxops.forward import kl as forward
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._shards import Shards

_KL = Method(forward.kl_divergence, backward.kl_divergence_bp, argnums=(2, 4), residuals=forward.terms, precision="own")


@op(rows=Integer(), columns=Integer(), values=Values(FLOAT), order=Integer(), y=Values(FLOAT))
def kl_divergence(
    rows: Array, columns: Array, values: Array, order: Array, y: ArrayLike, repulsion: Repulsion
) -> Array:
    repel, loss = partial(repulsion, shards=Shards()), Output((), dtype=wide_dtype(y.dtype))
    return _KL(rows, columns, values, order, y, repel=repel, dof=repulsion.dof, out=loss)
