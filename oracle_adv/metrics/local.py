"""The local robustness metrics: the Jacobian-error vector, and the Jacobian's singular values."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..attacks.gradients import GradientKind
from ..core import trees
from ..core.arguments import check_count, check_type
from ..core.batches import as_batch, batch_size
from ..core.keys import sample_keys
from ..core.norms import norm, normalise
from ..core.status import PerSample, Status, first_failure, require
from ..execution.chunks import default_chunk_size, map_samples
from ..execution.devices import Devices
from ..oracles.protocol import AbstractOracle
from .jacobian import Differentiated, Jacobian
from .svd import AbstractSingularMethod, Lanczos


class JacobianError(PerSample):
    """g = J_E^T e for each sample: the gradient of half the squared error. NaN on failure.

    Attributes:
        value: The 2-norm of g. An attack of small radius r raises ||e||^2 / 2 by r times this.
        direction: g over its norm, shaped like the inputs: where such an attack goes.
        vector: g itself.
        error: The 2-norm of e.
        exact: False where only the smoothest directions were probed, for lack of a VJP. The value
            is then a lower bound.
        status: A [`Status`][oracle_adv.Status] code.
        gradient: Which kind of derivative it had.
    """

    value: Float[Array, " batch"]
    direction: PyTree[Array]
    vector: PyTree[Array]
    error: Float[Array, " batch"]
    exact: Bool[Array, " batch"]
    status: Int[Array, " batch"]
    gradient: GradientKind = eqx.field(static=True)


class SingularTriplets(PerSample):
    """The leading singular values and vectors of each sample's Jacobian, largest first.

    Attributes:
        values: They approach the true ones from below. NaN where a solve failed.
        right: Unit input directions, shaped like the inputs with the rank as axis 1.
        left: The unit output directions that they map to, likewise.
        converged: Whether each triplet met the tolerance.
        exact: Whether all did, on the whole Jacobian. If not, the values are lower bounds.
        num_products: Products with J or J^T.
        status: A [`Status`][oracle_adv.Status] code: `NOT_CONVERGED` unless all converged.
        gradient: Which kind of derivative the products had.
    """

    values: Float[Array, "batch k"]
    right: PyTree[Array]
    left: PyTree[Array]
    converged: Bool[Array, "batch k"]
    exact: Bool[Array, " batch"]
    num_products: Int[Array, " batch"]
    status: Int[Array, " batch"]
    gradient: GradientKind = eqx.field(static=True)


def jacobian_error(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    *,
    input_scale: PyTree = None,
    output_scale: PyTree = None,
    directions: int = 256,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> JacobianError:
    """How fast the error can grow from each input. It costs one solve and one VJP a sample.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: Inputs, with the batch on the leading axis.
        input_scale: The unit of each input entry, shaped like one sample. Zero leaves it out.
        output_scale: Divides F - G, for outputs of mixed units.
        directions: Without a VJP, the most directions to probe, smoothest first. Each costs a
            JVP, or two solves.
        chunk_size: How many samples to measure at once.
        devices: To share the samples between, such as `jax.devices()`.
    """
    fn = Differentiated(model, oracle, "error", (input_scale, output_scale), directions)
    return map_samples(
        _jacobian_error, fn, as_batch(xs, "xs"), chunk_size=chunk_size, devices=devices
    )


def _jacobian_error(fn: Differentiated, x: PyTree[Array]) -> JacobianError:
    jacobian = Jacobian(fn, x, forward=False)
    e = trees.flatten(jacobian.value)
    g = jacobian.backward(normalise(e), jacobian.status == 0)
    status, size = jacobian.status_of(g, normalise(e)), norm(e)
    direction, vector = (trees.unflatten(v, x) for v in (normalise(g), size * g))
    exact = (status == 0) & jacobian.complete
    return JacobianError(
        size * norm(g), direction, vector, size, exact, status, fn.kind(forward=False)
    )


def singular_triplets(
    model: Callable | None,
    oracle: AbstractOracle,
    xs: PyTree,
    k: int,
    *,
    key: PRNGKeyArray,
    of: str = "error",
    method: AbstractSingularMethod | None = None,
    input_scale: PyTree = None,
    output_scale: PyTree = None,
    directions: int = 256,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> SingularTriplets:
    """The k largest singular values of a Jacobian at each input, with their vectors.

    No matrix is formed. Where there is no JVP, central differences stand in for it.

    Args:
        model: Any callable on one sample. It may be `None` for the solver's Jacobian.
        oracle: The solver.
        xs: Inputs, with the batch on the leading axis.
        k: How many.
        key: One key, or one per sample.
        of: `"error"`, `"model"` or `"solver"`.
        method: The default is `Lanczos()`; `PowerIteration()` is the paper's.
        input_scale: As in [`jacobian_error`][oracle_adv.jacobian_error].
        output_scale: Likewise.
        directions: Likewise.
        chunk_size: How many samples to measure at once.
        devices: To share the samples between, such as `jax.devices()`.
    """
    check_count("k", k)
    method = Lanczos() if method is None else method
    check_type("method", method, AbstractSingularMethod, "PowerIteration()")
    fn = Differentiated(model, oracle, of, (input_scale, output_scale), directions)
    xs = as_batch(xs, "xs")
    keys = sample_keys(key, batch_size(xs, "xs"))
    chunk_size = max(1, default_chunk_size(xs, fn) // k) if chunk_size is None else chunk_size
    return map_samples(_triplets, (fn, method, k), xs, keys, chunk_size=chunk_size, devices=devices)


def _triplets(
    shared: tuple[Differentiated, AbstractSingularMethod, int], x: PyTree[Array], key: PRNGKeyArray
) -> SingularTriplets:
    fn, method, k = shared
    jacobian = Jacobian(fn, x)
    if k > min(jacobian.shape):
        raise ValueError(
            f"`k={k}` is too many: the Jacobian is {jacobian.shape[0]} by {jacobian.shape[1]}."
        )
    values, left, right, converged, steps = method.run(jacobian, k, key)
    values = trees.nan_unless(jacobian.resolves(values[0]), values)
    valid = jnp.isfinite(values).all()
    converged &= valid
    status = first_failure(
        jacobian.status_of(values), require(converged.all(), Status.NOT_CONVERGED)
    )
    shaped = lambda rows, like: jax.vmap(trees.unflatten, (0, None))(rows, like)
    return SingularTriplets(
        values=values,
        right=trees.nan_unless(valid, shaped(right, x)),
        left=trees.nan_unless(valid, shaped(left, jacobian.value)),
        converged=converged,
        exact=(status == 0) & jacobian.complete,
        num_products=jacobian.cost(2 * k * steps),
        status=status,
        gradient=fn.kind(forward=True),
    )
