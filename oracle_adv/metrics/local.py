"""The local robustness metrics: the Jacobian-error vector, and the Jacobian's singular values."""

from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..attacks.gradients import GradientKind
from ..constraints.product import Constraints
from ..core import trees
from ..core.arguments import check_count, check_type
from ..core.batches import as_batch, batch_size
from ..core.keys import sample_keys
from ..core.norms import norm, normalise
from ..core.status import PerSample, Status, first_failure, require
from ..execution.chunks import default_chunk_size, map_samples
from ..execution.devices import Devices
from ..execution.tracing import trace_scope
from ..oracles.protocol import AbstractOracle
from .jacobian import Differentiated, Jacobian, OwnSettings, Part
from .svd import AbstractSingularMethod, Lanczos


class JacobianError(PerSample):
    """The gradient g = J^T e of half the squared error, for each sample.

    [`jacobian_error`][oracle_adv.jacobian_error] returns it. Here e is the model's output minus the
    oracle's, and J is its Jacobian. `value`, `direction` and `vector` are NaN unless the status is
    `OK`.

    Attributes:
        value: The 2-norm of g. An attack with a small radius r in the 2-norm raises ||e||^2 / 2 by
            about r times this.
        direction: g over its norm, shaped like the inputs. Such an attack goes this way.
        vector: g itself.
        error: The 2-norm of e.
        exact: Whether g is complete. Without a VJP only the smoothest directions are probed, and
            the value may be a lower bound.
        num_solves: The solver calls that it took. A solve with its derivatives counts once.
        status: A [`Status`][oracle_adv.Status] code for each sample. The property `ok` is true
            where it is `OK`.
        gradient: Which [`GradientKind`][oracle_adv.GradientKind] of derivative it had.
    """

    value: Float[Array, " batch"]
    direction: PyTree[Array]
    vector: PyTree[Array]
    error: Float[Array, " batch"]
    exact: Bool[Array, " batch"]
    num_solves: Int[Array, " batch"]
    status: Int[Array, " batch"]
    gradient: GradientKind = eqx.field(static=True)


class SingularTriplets(PerSample):
    """The result of [`singular_triplets`][oracle_adv.singular_triplets], largest value first.

    With the status `NOT_CONVERGED` the values are lower bounds. After any other failure, such as a
    failed solve or a model with no gradient, the values and the vectors are NaN.

    Attributes:
        values: The singular values, of shape `(batch, k)`. They approach the true ones from below.
        right: Unit input directions, shaped like the inputs with the rank as axis 1.
        left: The unit output directions that they map to, also with the rank as axis 1.
        converged: Whether each triplet met the tolerance.
        exact: Whether all did, on the whole Jacobian. If not, the values are lower bounds.
        num_products: The number of products with the Jacobian or its transpose.
        num_solves: The solver calls that it took. A solve with its derivatives counts once.
        status: A [`Status`][oracle_adv.Status] code: `NOT_CONVERGED` unless all converged.
        gradient: Which [`GradientKind`][oracle_adv.GradientKind] of derivative the products had.
    """

    values: Float[Array, "batch k"]
    right: PyTree[Array]
    left: PyTree[Array]
    converged: Bool[Array, "batch k"]
    exact: Bool[Array, " batch"]
    num_products: Int[Array, " batch"]
    num_solves: Int[Array, " batch"]
    status: Int[Array, " batch"]
    gradient: GradientKind = eqx.field(static=True)


@trace_scope()
def jacobian_error(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    *,
    constraint: Constraints | None = None,
    input_scale: PyTree = None,
    output_scale: PyTree = None,
    directions: int = 256,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> JacobianError:
    """Measures how fast the error can grow from each input, and in which direction.

    ```text
    g = J^T e,    where e = model(x) - oracle(x), and J is the Jacobian of e
    ```

    The vector g is the gradient of ||e||^2 / 2. So its norm predicts what an attack with a small
    radius will find. It costs one solve and one VJP for each sample, which makes it a cheap way to
    rank inputs or models.

    Example:
        ```python
        matrix = jnp.array([[3.0, 0.0], [0.0, 4.0]])  # The Jacobian of the error.
        oracle = oa.FunctionOracle(jnp.sin)


        def model(x):
            return jnp.sin(x) + matrix @ x


        result = oa.jacobian_error(model, oracle, np.array([[1.0, 0.0]]))
        print(np.asarray(result.value).round(3), result.direction)  # -> [9.] [[1. 0.]]
        ```

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The inputs: an array or a pytree of arrays, with the batch on the leading axis.
        constraint: If given, the entries that it fixes are left out, and no solve leaves its
            bounds. Its radius and its units play no part. By default every entry counts.
        input_scale: The unit of each input entry: a number, or shaped like one sample. A unit of
            zero leaves its entry out. By default every unit is one.
        output_scale: Divides the outputs, for those of mixed units. It is a number, or is shaped
            like one output. By default nothing is scaled.
        directions: Where the model or the oracle has no VJP, the most directions to probe,
            smoothest first. Each costs a JVP, or two solves. The default is 256.
        chunk_size: How many samples one core or device takes at once. Memory grows with it. The
            default follows from the size of a sample.
        devices: The devices to share the samples between, such as `jax.devices()`. By default
            one device takes them all.

    Returns:
        The vector g at each input, with its norm and its direction.
    """
    fn = Differentiated(
        model,
        oracle,
        part=Part.ERROR,
        input_scale=input_scale,
        output_scale=output_scale,
        directions=directions,
    )
    xs = as_batch(xs, "xs")
    fn, settings = fn.prepared(xs, forward=False).within(constraint, xs)
    return map_samples(_jacobian_error, fn, xs, settings, chunk_size=chunk_size, devices=devices)


def _jacobian_error(
    fn: Differentiated, x: PyTree[Array], settings: OwnSettings | None
) -> JacobianError:
    jacobian = Jacobian(fn, x, settings, forward=False)
    residual = trees.flatten(jacobian.value)
    error = norm(residual)
    # A unit vector is pulled back, so that a tiny or a huge error stays within the dtype's range.
    pulled = jacobian.pull(normalise(residual), jacobian.solved)
    status = jacobian.status_of(pulled.vector, pulled)
    slope = trees.nan_unless(status == 0, pulled.vector)
    return JacobianError(
        value=error * norm(slope),
        direction=trees.unflatten(normalise(slope), x),
        vector=trees.unflatten(error * slope, x),
        error=error,
        exact=(status == 0) & jacobian.complete,
        num_solves=jacobian.num_solves(forward_products=0),
        status=status,
        gradient=fn.kind(forward=False),
    )


@trace_scope()
def singular_triplets(
    model: Callable | None,
    oracle: AbstractOracle,
    xs: PyTree,
    k: int,
    *,
    key: PRNGKeyArray,
    of: str = "error",
    method: AbstractSingularMethod | None = None,
    constraint: Constraints | None = None,
    input_scale: PyTree = None,
    output_scale: PyTree = None,
    directions: int = 256,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> SingularTriplets:
    """Finds the k largest singular values of a Jacobian J at each input, with their vectors.

    ```text
    J right[i] = values[i] left[i]
    ```

    The right vectors are the changes of the input to which the error responds most, and the left
    ones are those responses. No matrix is formed. Each step of the iteration takes k JVPs and k
    VJPs. Where there is no JVP, two solves stand in for each.

    Example:
        ```python
        matrix = jnp.array([[3.0, 0.0], [0.0, 4.0]])  # The Jacobian of the error.
        oracle = oa.FunctionOracle(jnp.sin)


        def model(x):
            return jnp.sin(x) + matrix @ x


        triplets = oa.singular_triplets(model, oracle, np.ones((1, 2)), k=2, key=jax.random.key(0))
        print(np.asarray(triplets.values).round(3))  # -> [[4. 3.]]
        ```

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
            It may be `None` with `of="solver"`.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The inputs: an array or a pytree of arrays, with the batch on the leading axis.
        k: How many singular values to find.
        key: One random key, or one for each sample.
        of: Whose Jacobian to measure: `"error"` for the model minus the solver, which is the
            default, or `"model"` or `"solver"`.
        method: How to iterate. The default is `Lanczos()`; `PowerIteration()` is the paper's.
        constraint: If given, the entries that it fixes are left out, and no solve leaves its
            bounds. Its radius and its units play no part. By default every entry counts.
        input_scale: The unit of each input entry: a number, or shaped like one sample. A unit of
            zero leaves its entry out. By default every unit is one.
        output_scale: Divides the outputs, for those of mixed units. It is a number, or is shaped
            like one output. By default nothing is scaled.
        directions: Where the model or the oracle has no VJP, the most directions to probe,
            smoothest first. Each costs a JVP, or two solves. The default is 256.
        chunk_size: How many samples one core or device takes at once. Memory grows with it. The
            default follows from the size of a sample.
        devices: The devices to share the samples between, such as `jax.devices()`. By default
            one device takes them all.

    Returns:
        The values and the vectors for each sample, and whether they converged.
    """
    check_count("k", k)
    if method is None:
        method = Lanczos()
    check_type("method", method, AbstractSingularMethod, "PowerIteration()")
    fn = Differentiated(
        model,
        oracle,
        part=of,
        input_scale=input_scale,
        output_scale=output_scale,
        directions=directions,
    )
    xs = as_batch(xs, "xs")
    keys = sample_keys(key, batch_size(xs, "xs"))
    fn, settings = fn.prepared(xs, forward=True).within(constraint, xs)
    if chunk_size is None:  # Each sample takes k products at once.
        chunk_size = max(1, default_chunk_size(xs, fn) // k)
    return map_samples(
        _triplets, (fn, method, k), xs, settings, keys, chunk_size=chunk_size, devices=devices
    )


def _triplets(
    shared: tuple[Differentiated, AbstractSingularMethod, int],
    x: PyTree[Array],
    settings: OwnSettings | None,
    key: PRNGKeyArray,
) -> SingularTriplets:
    fn, method, k = shared
    jacobian = Jacobian(fn, x, settings)
    outputs, inputs = jacobian.shape
    if k > min(outputs, inputs):
        raise ValueError(f"`k={k}` is too many: the Jacobian is {outputs} by {inputs}.")
    estimate = method.run(jacobian, k, key)

    resolved = jacobian.resolves(estimate.values[0])
    products_status = jacobian.status_of(trees.nan_unless(resolved, estimate.values))
    valid = products_status == 0  # An estimate that has only not converged is still a lower bound.
    converged = estimate.converged & valid
    status = first_failure(products_status, require(converged.all(), Status.NOT_CONVERGED))
    unflatten_rows = jax.vmap(trees.unflatten, in_axes=(0, None))
    return SingularTriplets(
        values=trees.nan_unless(valid, estimate.values),
        right=trees.nan_unless(valid, unflatten_rows(estimate.right, x)),
        left=trees.nan_unless(valid, unflatten_rows(estimate.left, jacobian.value)),
        converged=converged,
        exact=(status == 0) & jacobian.complete,
        num_products=jacobian.num_products(2 * k * estimate.steps),
        num_solves=jacobian.num_solves(k * estimate.steps),
        status=status,
        gradient=fn.kind(forward=True),
    )
