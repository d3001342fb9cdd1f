"""A gradient checker for any JAX function, `custom_vjp` and `custom_jvp` rules above all."""

from jaxops.gradcheck._api import assert_gradients, check_gradients
from jaxops.gradcheck._origin.api import locate_nan
from jaxops.gradcheck._origin.report import Origin
from jaxops.gradcheck._report import Culprit, Failure, GradientReport

__all__ = ["Culprit", "Failure", "GradientReport", "Origin", "assert_gradients", "check_gradients", "locate_nan"]
