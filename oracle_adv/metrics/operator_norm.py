"""Induced norms of a Jacobian."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..attacks.gradients import GradientKind
from ..constraints.projections import steepest_direction
from ..core import trees
from ..core.arguments import check_count, check_exponent
from ..core.batches import as_batch, batch_size
from ..core.keys import sample_keys
from ..core.norms import norm
from ..core.status import PerSample
from ..execution.chunks import map_samples
from ..execution.devices import Devices
from ..oracles.protocol import AbstractOracle
from .jacobian import Differentiated, Inputs, Jacobian
from .local import singular_triplets
from .svd import Lanczos

_STARTS = 4  # Ascents that a lower bound is the best of.


class OperatorNorm(PerSample):
    """The largest ||J v||_q over ||v||_p <= 1, for each sample. NaN where a solve failed.

    Attributes:
        value: The norm, or a lower bound on it.
        direction: A v that attains the value, shaped like the inputs.
        converged: Whether the iteration settled.
        exact: Whether the value is the norm. If not, it is a lower bound.
        num_products: Products with J or J^T.
        status: A [`Status`][oracle_adv.Status] code.
        gradient: Which kind of derivative the products had.
    """

    value: Float[Array, " batch"]
    direction: PyTree[Array]
    converged: Bool[Array, " batch"]
    exact: Bool[Array, " batch"]
    num_products: Int[Array, " batch"]
    status: Int[Array, " batch"]
    gradient: GradientKind = eqx.field(static=True)


def spectral_norm(
    model: Callable | None, oracle: AbstractOracle, xs: PyTree, *, key: PRNGKeyArray, **options: Any
) -> OperatorNorm:
    """The largest singular value of the error's Jacobian at each input.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: Inputs, with the batch on the leading axis.
        key: One key, or one per sample.
        **options: The keywords of [`singular_triplets`][oracle_adv.singular_triplets], such as
            `of="solver"` and `method`.
    """
    top = singular_triplets(model, oracle, xs, 1, key=key, **options)
    leading = trees.take((top.values, top.right, top.converged), (slice(None), 0))
    return OperatorNorm(*leading, top.exact, top.num_products, top.status, top.gradient)


def operator_norm(
    model: Callable | None,
    oracle: AbstractOracle,
    xs: PyTree,
    p: float,
    q: float,
    *,
    key: PRNGKeyArray,
    of: str = "error",
    max_products: int = 1024,
    input_scale: PyTree = None,
    output_scale: PyTree = None,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> OperatorNorm:
    """The p-to-q norm of a Jacobian at each input.

    It is exact for p = q = 2; for p = 1, from every column; and for q = infinity or one output,
    from every row. The others are NP-hard in general. For them, and where the rows or columns
    outnumber `max_products`, a generalised power iteration gives a lower bound. See `.exact`.

    Args:
        model: Any callable on one sample. It may be `None` for the solver's Jacobian.
        oracle: The solver.
        xs: Inputs, with the batch on the leading axis.
        p: The input norm, from 1 to infinity.
        q: The output norm, likewise.
        key: One key, or one per sample.
        of: `"error"`, `"model"` or `"solver"`.
        max_products: The most products with J or J^T for each sample, at least 8.
        input_scale: As in [`jacobian_error`][oracle_adv.jacobian_error].
        output_scale: Likewise.
        chunk_size: How many samples to measure at once.
        devices: To share the samples between, such as `jax.devices()`.
    """
    check_exponent("p", p)
    check_exponent("q", q)
    check_count("max_products", max_products, least=2 * _STARTS)
    if p == q == 2:
        return spectral_norm(
            *(model, oracle, xs),
            key=key,
            of=of,
            method=Lanczos(max_steps=min(64, max_products // 2)),
            input_scale=input_scale,
            output_scale=output_scale,
            directions=max_products,
            chunk_size=chunk_size,
            devices=devices,
        )
    fn = Differentiated(model, oracle, of, (input_scale, output_scale), max_products)
    xs = as_batch(xs, "xs")
    keys = sample_keys(key, batch_size(xs, "xs"))
    return map_samples(_measure, (fn, p, q), xs, keys, chunk_size=chunk_size, devices=devices)


def _dual(p: float) -> float:
    return math.inf if p == 1 else 1 if p == math.inf else p / (p - 1)


def _measure(
    shared: tuple[Differentiated, float, float], x: PyTree[Array], key: PRNGKeyArray
) -> OperatorNorm:
    fn, p, q = shared
    jacobian = Jacobian(fn, x)
    (outputs, inputs), solved = jacobian.shape, jacobian.status == 0
    unit = lambda index, size: jax.nn.one_hot(index, size, dtype=jacobian.dtype)
    by_rows = (q == math.inf or outputs == 1) and outputs < fn.directions
    by_columns = (p == 1 or inputs == 1) and inputs <= fn.directions
    if by_rows and not (by_columns and inputs < outputs):
        row = lambda i: jacobian.backward(unit(i, outputs), solved)
        sizes = jax.lax.map(lambda i: norm(row(i), _dual(p)), jnp.arange(outputs))
        v, converged, products = steepest_direction(row(sizes.argmax()), p), True, outputs + 1
    elif by_columns:
        column = lambda j: jacobian.forward(unit(j, inputs), solved)
        sizes = jax.lax.map(lambda j: norm(column(j), q), jnp.arange(inputs))
        v, converged, products = unit(sizes.argmax(), inputs), True, inputs
    else:
        steps = min(50, fn.directions // (2 * _STARTS))
        ascend = lambda key: _ascend(jacobian, p, q, steps, key)
        sizes, vs, settled, counts = jax.vmap(ascend)(jax.random.split(key, _STARTS))
        v, converged, products = vs[sizes.argmax()], settled[sizes.argmax()], 2 * counts.sum()
    usable = (by_rows and not by_columns) | jacobian.resolves(sizes.max())
    status = jacobian.status_of(trees.nan_unless(usable, sizes))
    return OperatorNorm(
        *trees.nan_unless(status == 0, (sizes.max(), trees.unflatten(v, x))),
        converged=(status == 0) & converged,
        exact=(status == 0) & (jacobian.complete and (by_rows or by_columns)),
        num_products=jacobian.cost(products),
        status=status,
        gradient=fn.kind(forward=not by_rows or by_columns),
    )


def _ascend(
    jacobian: Jacobian, p: float, q: float, steps: int, key: PRNGKeyArray
) -> tuple[Array, Inputs, Array, Array]:
    """Boyd's iteration, which never loses: the value, its direction, convergence, and the steps."""

    def going(carry: tuple) -> Bool[Array, ""]:
        value, _, _, settled, count = carry
        return ~settled & (count < steps) & jnp.isfinite(value)

    def step(carry: tuple) -> tuple:
        old, _, v, _, count = carry
        image = jacobian.forward(v, going(carry))
        g = jacobian.backward(steepest_direction(image, _dual(q)), going(carry))
        value = norm(image, q)
        return value, v, steepest_direction(g, p), value <= old * (1 + 1e-4), count + 1

    v = steepest_direction(jax.random.normal(key, jacobian.shape[1:], jacobian.dtype), p)
    zero = trees.nan_unless(jacobian.status == 0, jnp.zeros((), jacobian.dtype))
    value, v, _, settled, count = jax.lax.while_loop(
        going, step, (zero - 1, v, v, jnp.array(False), jnp.int32(0))
    )
    return value, v, settled, count
