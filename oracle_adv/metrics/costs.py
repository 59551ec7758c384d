"""The most solves that a local metric takes at one input. Nothing is measured to find them."""

from collections.abc import Callable

import numpy as np
from jaxtyping import PyTree

from ..core.batches import num_floats
from ..execution.tracing import trace_scope
from ..oracles import tasks
from ..oracles.protocol import AbstractOracle
from .differences import MOST_CALIBRATION_SOLVES
from .jacobian import Differentiated, Part
from .svd import AbstractSingularMethod


def most_solves_for_jacobian_error(
    model: Callable, oracle: AbstractOracle, xs: PyTree[np.ndarray], *, directions: int
) -> int:
    """A bound on each sample's `num_solves` in `jacobian_error`, with or without a constraint."""
    return _most_solves(model, oracle, xs, directions=directions, products=0)


def most_solves_for_spectral_norm(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree[np.ndarray],
    *,
    method: AbstractSingularMethod,
    directions: int,
) -> int:
    """A bound on each sample's `num_solves` in `spectral_norm`, with or without a constraint."""
    return _most_solves(model, oracle, xs, directions=directions, products=method.step_limit(k=1))


@trace_scope()
def _most_solves(
    model: Callable, oracle: AbstractOracle, xs: PyTree, *, directions: int, products: int
) -> int:
    """The solves of a metric of the error that asks for this many products with J."""
    fn = Differentiated(
        model, oracle, part=Part.ERROR, input_scale=None, output_scale=None, directions=directions
    )
    error = fn.prepared(xs, forward=products > 0).error
    if not tasks.calls_solver(error.oracle):
        return 0
    if not error.has_vjp:
        products = min(directions, num_floats(xs))
    if error.has_jvp or products == 0:
        return 1 + products
    return 1 + MOST_CALIBRATION_SOLVES + 2 * products
