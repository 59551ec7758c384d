"""Induced norms of a Jacobian."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from ..attacks.gradients import GradientKind
from ..constraints.product import Constraints
from ..constraints.projections import steepest_direction
from ..core import trees
from ..core.arguments import check_count, check_exponent
from ..core.batches import as_batch, batch_size
from ..core.keys import sample_keys
from ..core.norms import dual_exponent, norm
from ..core.status import PerSample
from ..execution.chunks import map_samples
from ..execution.devices import Devices
from ..execution.loops import map_in_turn
from ..execution.tracing import trace_scope
from ..oracles.protocol import AbstractOracle
from .jacobian import Differentiated, Inputs, Jacobian, OwnSettings
from .local import singular_triplets
from .svd import Lanczos

_STARTS = 4  # A lower bound is the best of the iterations from this many random vectors.
_MAX_STEPS = 50  # Of each of those iterations.
_TOLERANCE = 1e-4  # An iteration has converged once a step gains less than this share.


class OperatorNorm(PerSample):
    """The largest ||J v||_q over ||v||_p <= 1, for each sample's Jacobian J.

    [`spectral_norm`][oracle_adv.spectral_norm] and [`operator_norm`][oracle_adv.operator_norm]
    return it. With the status `NOT_CONVERGED` the value is a lower bound. After any other failure,
    such as a failed solve or a model with no gradient, the value and the direction are NaN.

    Attributes:
        value: The norm, or a lower bound on it.
        direction: A v that attains the value, shaped like the inputs.
        converged: Whether the iteration settled.
        exact: Whether the value is the norm. If not, it is a lower bound.
        num_products: The number of products with J or J^T.
        num_solves: The solver calls that it took. A solve with its derivatives counts once.
        status: A [`Status`][oracle_adv.Status] code for each sample. The property `ok` is true
            where it is `OK`.
        gradient: Which [`GradientKind`][oracle_adv.GradientKind] of derivative the products had.
    """

    value: Float[Array, " batch"]
    direction: PyTree[Array]
    converged: Bool[Array, " batch"]
    exact: Bool[Array, " batch"]
    num_products: Int[Array, " batch"]
    num_solves: Int[Array, " batch"]
    status: Int[Array, " batch"]
    gradient: GradientKind = eqx.field(static=True)


def spectral_norm(
    model: Callable | None, oracle: AbstractOracle, xs: PyTree, *, key: PRNGKeyArray, **options: Any
) -> OperatorNorm:
    """Finds the largest singular value of the error's Jacobian J at each input.

    ```text
    ||J||_2 = the largest ||J v||_2 over all v with ||v||_2 = 1
    ```

    It is the most that a small change of the input can change the error, for each unit of its own
    2-norm. Unlike [`jacobian_error`][oracle_adv.jacobian_error], it does not depend on how large
    the error already is. It is [`singular_triplets`][oracle_adv.singular_triplets] with k = 1.

    Example:
        ```python
        matrix = jnp.array([[3.0, 0.0], [0.0, 4.0]])  # The Jacobian of the error.
        oracle = oa.FunctionOracle(jnp.sin)


        def model(x):
            return jnp.sin(x) + matrix @ x


        result = oa.spectral_norm(model, oracle, np.ones((1, 2)), key=jax.random.key(0))
        print(np.asarray(result.value).round(3))  # -> [4.]
        ```

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
            It may be `None` with `of="solver"`.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The inputs: an array or a pytree of arrays, with the batch on the leading axis.
        key: One random key, or one for each sample.
        **options: The keywords of [`singular_triplets`][oracle_adv.singular_triplets], such as
            `of="solver"`, `method` and `constraint`.

    Returns:
        The norm at each input, and the direction v that attains it.
    """
    triplets = singular_triplets(model, oracle, xs, 1, key=key, **options)
    return OperatorNorm(
        value=_first_rank(triplets.values),
        direction=jax.tree.map(_first_rank, triplets.right),
        converged=_first_rank(triplets.converged),
        exact=triplets.exact,
        num_products=triplets.num_products,
        num_solves=triplets.num_solves,
        status=triplets.status,
        gradient=triplets.gradient,
    )


def _first_rank(array: Shaped[Array, "batch k *rest"]) -> Shaped[Array, "batch *rest"]:
    if trees.is_traced(array):
        return array[:, 0]
    return jax.device_put(np.asarray(array)[:, 0])  # JAX would compile a program for the slice.


@trace_scope()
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
    constraint: Constraints | None = None,
    input_scale: PyTree = None,
    output_scale: PyTree = None,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> OperatorNorm:
    """Finds the p-to-q norm of the error's Jacobian J at each input.

    ```text
    ||J||_(p,q) = the largest ||J v||_q over all v with ||v||_p = 1
    ```

    With p and q both infinite, for instance, it is the most that any one entry of the error can
    change, for each unit by which all entries of the input may move.

    It is exact for p = q = 2, for p = 1, and for q = infinity or a single output. The other norms
    are NP-hard in general. For those, and where the rows or the columns of J outnumber
    `max_products`, a generalised power iteration gives a lower bound. The field `exact` of the
    result says which you got.

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
            It may be `None` with `of="solver"`.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The inputs: an array or a pytree of arrays, with the batch on the leading axis.
        p: The exponent of the input's norm, from 1 to infinity.
        q: The exponent of the output's norm, from 1 to infinity.
        key: One random key, or one for each sample.
        of: Whose Jacobian to measure: `"error"` for the model minus the solver, which is the
            default, or `"model"` or `"solver"`.
        max_products: The most products with the Jacobian or its transpose for each sample. It must
            be at least 8. The default is 1024.
        constraint: If given, the entries that it fixes are left out, and no solve leaves its
            bounds. Its radius and its units play no part. By default every entry counts.
        input_scale: The unit of each input entry: a number, or shaped like one sample. A unit of
            zero leaves its entry out. By default every unit is one.
        output_scale: Divides the outputs, for those of mixed units. It is a number, or is shaped
            like one output. By default nothing is scaled.
        chunk_size: How many samples one core or device takes at once. Memory grows with it. The
            default follows from the size of a sample.
        devices: The devices to share the samples between, such as `jax.devices()`. By default
            one device takes them all.

    Returns:
        The norm at each input or a lower bound on it, and the direction v that attains it.
    """
    check_exponent("p", p)
    check_exponent("q", q)
    check_count("max_products", max_products, least=2 * _STARTS)
    if p == q == 2:
        return spectral_norm(
            model,
            oracle,
            xs,
            key=key,
            of=of,
            method=Lanczos(max_steps=min(64, max_products // 2)),
            constraint=constraint,
            input_scale=input_scale,
            output_scale=output_scale,
            directions=max_products,
            chunk_size=chunk_size,
            devices=devices,
        )
    fn = Differentiated(
        model,
        oracle,
        part=of,
        input_scale=input_scale,
        output_scale=output_scale,
        directions=max_products,
    )
    xs = as_batch(xs, "xs")
    keys = sample_keys(key, batch_size(xs, "xs"))
    fn, settings = fn.prepared(xs, forward=True).within(constraint, xs)
    shared = (fn, p, q, max_products)
    return map_samples(_measure, shared, xs, settings, keys, chunk_size=chunk_size, devices=devices)


class _Maximum(NamedTuple):
    """The outcome of one way to find the norm."""

    values: Float[Array, " tried"]  # The norm is the largest of these.
    direction: Inputs  # It attains the largest.
    converged: Bool[Array, ""] | bool
    forward_products: Int[Array, ""] | int
    backward_products: Int[Array, ""] | int


def _measure(
    shared: tuple[Differentiated, float, float, int],
    x: PyTree[Array],
    settings: OwnSettings | None,
    key: PRNGKeyArray,
) -> OperatorNorm:
    fn, p, q, max_products = shared
    jacobian = Jacobian(fn, x, settings)
    outputs, inputs = jacobian.shape
    rows_suffice = (q == math.inf or outputs == 1) and outputs < max_products
    columns_suffice = (p == 1 or inputs == 1) and inputs <= max_products
    if columns_suffice and (inputs < outputs or not rows_suffice):
        maximum = _largest_column(jacobian, q)
    elif rows_suffice:
        maximum = _largest_row(jacobian, p)
    else:
        maximum = _best_iteration(jacobian, p, q, max_products, key)

    value = maximum.values.max()
    # Rows come from products with J^T, so differences that stand in for J do not touch them.
    forward = columns_suffice or not rows_suffice
    resolved = jacobian.resolves(value) if forward else True
    status = jacobian.status_of(trees.nan_unless(resolved, maximum.values))
    ok = status == 0
    # Multiplying by NaN would not do: XLA turns a product with a one-hot vector into a selection.
    direction = jnp.where(ok, maximum.direction, jnp.nan)
    return OperatorNorm(
        value=trees.nan_unless(ok, value),
        direction=trees.unflatten(direction, x),
        converged=ok & maximum.converged,
        exact=ok & jacobian.complete & (rows_suffice or columns_suffice),
        num_products=jacobian.num_products(maximum.forward_products + maximum.backward_products),
        num_solves=jacobian.num_solves(maximum.forward_products),
        status=status,
        gradient=fn.kind(forward=forward),
    )


def _largest_row(jacobian: Jacobian, p: float) -> _Maximum:
    """The p-to-infinity norm, which is the largest dual norm of a row."""
    outputs, _ = jacobian.shape

    def row(index: Int[Array, ""]) -> Inputs:
        unit_vector = jax.nn.one_hot(index, outputs, dtype=jacobian.dtype)
        return jacobian.backward(unit_vector, jacobian.solved)

    # Only the norms are kept, so that no matrix is formed. The largest row is then found again.
    values = map_in_turn(lambda index: norm(row(index), dual_exponent(p)), jnp.arange(outputs))
    direction = steepest_direction(row(values.argmax()), p)
    return _Maximum(
        values, direction, converged=True, forward_products=0, backward_products=outputs + 1
    )


def _largest_column(jacobian: Jacobian, q: float) -> _Maximum:
    """The 1-to-q norm, which is the largest q-norm of a column."""
    _, inputs = jacobian.shape

    def unit_vector(index: Int[Array, ""]) -> Inputs:
        return jax.nn.one_hot(index, inputs, dtype=jacobian.dtype)

    def column_norm(index: Int[Array, ""], active: Bool[Array, ""]) -> Float[Array, ""]:
        return norm(jacobian.forward(unit_vector(index), active), q)

    values = jacobian.for_each(column_norm, jnp.arange(inputs), jnp.ones(inputs, bool))
    return _Maximum(
        values,
        unit_vector(values.argmax()),
        converged=True,
        forward_products=inputs,
        backward_products=0,
    )


def _best_iteration(
    jacobian: Jacobian, p: float, q: float, max_products: int, key: PRNGKeyArray
) -> _Maximum:
    """A lower bound on any norm: the best of Boyd's iterations from a few random starts."""
    max_steps = min(_MAX_STEPS, max_products // (2 * _STARTS))
    keys = jax.random.split(key, _STARTS)
    ends = jax.vmap(lambda key: _boyd_iteration(jacobian, p, q, max_steps, key))(keys)
    best = ends.value.argmax()
    return _Maximum(
        values=ends.value,
        direction=ends.direction[best],
        converged=ends.converged[best],
        forward_products=ends.steps.sum(),
        backward_products=ends.steps.sum(),
    )


class _Iterate(NamedTuple):
    value: Float[Array, ""]
    direction: Inputs  # It attains the value.
    next_direction: Inputs
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def _boyd_iteration(
    jacobian: Jacobian, p: float, q: float, max_steps: int, key: PRNGKeyArray
) -> _Iterate:
    """The power iteration, generalised to p-norms. Its value never falls from step to step."""

    def unfinished(iterate: _Iterate) -> Bool[Array, ""]:
        return ~iterate.converged & (iterate.steps < max_steps) & jnp.isfinite(iterate.value)

    def step(old: _Iterate) -> _Iterate:
        active = unfinished(old)
        image = jacobian.forward(old.next_direction, active)
        gradient = jacobian.backward(steepest_direction(image, dual_exponent(q)), active)
        value = norm(image, q)
        return _Iterate(
            value=value,
            direction=old.next_direction,
            next_direction=steepest_direction(gradient, p),
            converged=value <= old.value * (1 + _TOLERANCE),
            steps=old.steps + 1,
        )

    _, inputs = jacobian.shape
    direction = steepest_direction(jax.random.normal(key, (inputs,), jacobian.dtype), p)
    start = _Iterate(
        # Any first step gains on -1. After a failed solve, NaN stops the iteration at once.
        value=trees.nan_unless(jacobian.solved, jnp.full((), -1, jacobian.dtype)),
        direction=direction,
        next_direction=direction,
        converged=jnp.array(False),
        steps=jnp.int32(0),
    )
    return jax.lax.while_loop(unfinished, step, start)
