"""Every public name. `jaxops/__init__.py` loads this module on first use, and editors read `_api.pyi`."""

from jaxops import ops as _ops  # noqa: F401 (importing declares them)
from jaxops import tsne as tsne
from jaxops._core import declare as _declare
from jaxops._core.checking import checking as checking
from jaxops._core.tracing import OpRecord as OpRecord
from jaxops._core.tracing import record_ops as record_ops
from jaxops.gradcheck import GradientReport as GradientReport
from jaxops.gradcheck import assert_gradients as assert_gradients
from jaxops.gradcheck import check_gradients as check_gradients
from jaxops.libnd4j.table import execute as execute
from jaxops.libnd4j.table import list_ops as list_ops
from jaxops.libnd4j.table import output_shapes as output_shapes

globals().update(_declare.FUNCTIONS)
