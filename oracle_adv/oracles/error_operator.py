"""The error operator E = F - G, which attacks, metrics and training all share."""

import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import integers, trees
from ..core.arguments import check_positive, check_type
from ..core.batches import batch_size, finite_rows, sample_size
from ..core.errors import Argument, ArgumentTypeError
from ..core.frameworks import check_model, inference
from ..core.norms import norm
from ..core.status import Solution, Status, first_failure, require
from ..execution.chunks import explaining_scalar_samples
from ..execution.devices import off_other_meshes
from ..execution.snapshots import snapshot
from ..execution.switches import only_if
from ..execution.together import map_calls
from ..execution.tracing import TraceCache, is_transforming
from . import tasks
from .bridges import bridged_parts
from .calls import Pullback, checked_jvp, checked_solve, checked_vjp, entrywise, input_status
from .derivatives import with_true_jvp
from .jax_oracle import AbstractJaxOracle, finite_or_substitute
from .labels import label_one
from .protocol import AbstractOracle, prepare

_NOISY = 2e-5  # From this relative noise on, a difference's step is a percent of the input or so.


def residual(prediction: PyTree[Array], target: PyTree[Array], scale: PyTree = None) -> PyTree:
    """(prediction - target) / scale in the target's dtype. It never broadcasts."""
    if trees.shapes(prediction) != trees.shapes(target):
        raise ValueError(
            f"The model returns shape {trees.shapes(prediction)} for one sample, but its target "
            f"has shape {trees.shapes(target)}. `Adapted(model, post=...)` can reshape it."
        )
    return scaled(jax.tree.map(lambda p, t: p.astype(t.dtype) - t, prediction, target), scale)


def scaled(output: PyTree[Array], scale: PyTree) -> PyTree[Array]:
    """One output divided by an `output_scale`, which may be `None`."""
    if scale is None:
        return output
    return jax.tree.map(jnp.divide, output, trees.broadcast_like(scale, output, "output_scale"))


def scale_within_mask(oracle: AbstractOracle, scale: PyTree, target: PyTree[Array]) -> PyTree:
    """An `output_scale` that also leaves out the entries that the solver's own mask does."""
    mask = tasks.output_mask_of(oracle)
    if mask is None or target is None:
        return scale
    return jax.tree.map(
        lambda counts, divisor: jnp.where(counts != 0, divisor, jnp.inf),
        trees.broadcast_like(mask, target, "output_mask"),
        trees.broadcast_like(1 if scale is None else scale, target, "output_scale"),
    )


class Evaluation(eqx.Module):
    """The outputs of the model and the oracle at one input.

    An [`ErrorOperator`][oracle_adv.ErrorOperator] returns it, and an objective scores it. Its
    property `residual` is the difference of the two outputs, and `error` is the 2-norm of that.

    Attributes:
        input: The input x.
        model_input: What the model read: x itself, except in a `Rollout`.
        prediction: The model's output.
        target: The oracle's output, or `None` where the objective needs none.
        scale: The `output_scale` that divides differences of outputs, or `None`.
        status: A [`Status`][oracle_adv.Status] code, which is `OK` if both outputs are valid.
    """

    input: PyTree[Array]
    model_input: PyTree[Array]
    prediction: PyTree[Array]
    target: PyTree[Array]
    scale: PyTree[Array]
    status: Int[Array, ""]

    @property
    def residual(self) -> PyTree[Array]:
        """E(x) = (prediction - target) / scale."""
        return residual(self.prediction, self.target, self.scale)

    @property
    def error(self) -> Float[Array, ""]:
        """The 2-norm of the residual."""
        return norm(self.residual)

    @property
    def target_norm(self) -> Float[Array, ""]:
        """The 2-norm of target / scale."""
        return norm(scaled(self.target, self.scale))


class Differenced(NamedTuple):
    """What finite differences need, to stand in for a missing VJP.

    Attributes:
        rises: `rises(nearby, active)` is the change of what was pulled back, from x to each of a
            batch of nearby inputs. Paths that have a VJP count to first order. It solves nothing
            unless `active`, and is NaN where a solve fails.
        output_size: What a rise is uncertain by, for each unit of relative noise in the outputs.
    """

    rises: Callable[[PyTree[Array], Bool[Array, ""]], Float[Array, " count"]]
    output_size: Float[Array, ""]


class Gradient(eqx.Module):
    """A pullback through the error operator, as far as the model and the oracle can supply it.

    Attributes:
        known: The sum over the paths that have a VJP, shaped like x.
        model_responds: Whether the model's VJP is anything but zero. True if it has none.
        differenced: `None` if every path has a VJP.
    """

    known: Solution
    model_responds: Bool[Array, ""]
    differenced: Differenced | None


class _Linearised(NamedTuple):
    """An input or an output at x, and the cotangent that weighs a change in it."""

    value: PyTree[Array]
    cotangent: PyTree[Array]

    def rises(self, nearby: PyTree[Array]) -> Float[Array, " count"]:
        """The weighted change, for each of a batch of nearby values."""

        def rise(there: PyTree[Array]) -> Float[Array, ""]:
            change = trees.flatten(residual(*integers.as_floats((there, self.value))))
            weights = trees.flatten(self.cotangent).astype(change.dtype)
            return jnp.sum(jnp.where(change == 0, 0, weights * change))  # A pinned one may be NaN.

        return jax.vmap(rise)(nearby)

    @property
    def weighted(self) -> PyTree[Array]:
        return jax.tree.map(jnp.multiply, self.value, self.cotangent)


class _Parts(NamedTuple):
    """The differentiable parts of an `Evaluation`, or their tangents or cotangents."""

    input: PyTree[Array]
    model_input: PyTree[Array]
    prediction: PyTree[Array]
    target: PyTree[Array]


class _Model(AbstractJaxOracle):
    """A model under the oracle protocol.

    After a failed solve it gets a finite sample of the batch, as a user's solver does. Unlike a
    solver it is called even if there is none, since a condition around it slows its gradient.
    """

    function: Callable
    has_vjp: bool = eqx.field(static=True)
    has_jvp: bool = eqx.field(static=True)
    skips_nan: ClassVar[bool] = True

    def __init__(self, function: Callable):
        vars(self).update(function=function)  # As in `FunctionOracle`, this spares a warning.
        parts = bridged_parts(function)
        self.has_vjp = all(part.has_vjp for part in parts)
        self.has_jvp = all(part.has_jvp for part in parts)

    def evaluate(self, x: PyTree[Array], *, forward_mode: bool) -> Solution:
        prediction = self.function(finite_or_substitute(x))
        return Solution(jax.tree.map(jnp.asarray, prediction), input_status(x))


@prepare.register
def _prepare_model(model: _Model, xs: PyTree[Array]) -> AbstractOracle:
    traced = trees.replace(model, function=_trace_model(model.function, xs))
    parts = bridged_parts(model.function)
    if not parts:
        return traced
    if not all(part.is_tested for part in parts) and not is_transforming(xs):
        # Their tests decide which derivatives the model has, so they must come first.
        first = TraceCache().call(checked_solve, traced, _sample_to_try(xs))
        jax.block_until_ready(first)
    return trees.replace(_Model(model.function), function=traced.function)


def _sample_to_try(xs: PyTree) -> PyTree[np.ndarray]:
    """The first finite sample. If only shapes are known, as in a `Rollout`, it is a made-up one."""
    if trees.is_concrete(xs):
        xs = jax.device_get(xs)
        return trees.take(xs, np.argmax(finite_rows(xs)))

    def made_up(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.random.default_rng(0).uniform(0.1, 0.9, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(made_up, trees.like_sample(xs))


def _trace_model(function: Callable, xs: PyTree[Array]) -> Callable:
    try:
        return snapshot(function, trees.like_sample(xs))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ArgumentTypeError(
            "JAX cannot trace ",
            Argument("model"),
            ", which needs the values of its input. Wrap NumPy code as `ExternalModel(predict)`, "
            "and scikit-learn as `ExternalModel(estimator.predict, batched=True)`.",
        ) from error


def as_oracle(model: Callable) -> AbstractOracle:
    """A model in inference mode, under the oracle protocol."""
    check_model(model)
    model = inference(model)
    return model if isinstance(model, AbstractOracle) else _Model(model)


_RESIDUAL = operator.attrgetter("residual")


class ErrorOperator(eqx.Module):
    """The difference between a model F and an oracle G, as a function of one input x.

    ```text
    E(x) = (F(x) - G(x)) / output_scale
    ```

    Attacks, metrics and training are all built on it, and you need it only to write such a tool
    yourself. Calling it takes one solve, and returns an [`Evaluation`][oracle_adv.Evaluation]. In a
    task such as a [`Rollout`][oracle_adv.Rollout], both the model's input and its target come from
    that solve. The model runs in inference mode, and the outputs take the input's dtype.

    Example:
        ```python
        error = oa.ErrorOperator(lambda x: 2 * x, oa.FunctionOracle(lambda x: x))
        evaluation = error(jnp.array([3.0, 4.0]))
        print(evaluation.residual, evaluation.error)  # -> [3. 4.] 5.0
        ```

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
            An oracle also serves, so `FunctionOracle(model, vjp=False)` declares a model that has
            no derivatives.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        output_scale: Divides the difference, for outputs of mixed units. It is a positive number,
            or is shaped like one output. An infinite scale leaves its entry out. By default nothing
            is scaled.
    """

    model: AbstractOracle
    oracle: AbstractOracle
    output_scale: PyTree

    def __init__(self, model: Callable, oracle: AbstractOracle, output_scale: PyTree = None):
        check_type("oracle", oracle, AbstractOracle, "FunctionOracle(function)")
        self.model = as_oracle(model)
        self.oracle = oracle
        self.output_scale = trees.parameters(output_scale)
        for leaf in jax.tree.leaves(self.output_scale):
            if not trees.is_traced(leaf):  # An infinite scale leaves its entry out.
                check_positive("output_scale", leaf[leaf != math.inf])

    @property
    def has_vjp(self) -> bool:
        """Whether both the model and the oracle have a VJP."""
        return self.model.has_vjp and self.oracle.has_vjp

    @property
    def has_jvp(self) -> bool:
        """Whether both the model and the oracle have a JVP."""
        return self.model.has_jvp and self.oracle.has_jvp

    def using(self, oracle: AbstractOracle) -> ErrorOperator:
        """The same model against another oracle."""
        return trees.replace(self, oracle=oracle)

    def __call__(self, x: PyTree[Array]) -> Evaluation:
        """Evaluates the model and the oracle at x."""
        solution = checked_solve(self.oracle, x)
        model_input, target = self.oracle.split(x, solution.value)
        prediction = checked_solve(self.model, model_input)
        parts = _Parts(x, model_input, prediction.value, target)
        return self._evaluation(parts, _joint_status(solution, prediction))

    def against(self, model_input: PyTree[Array], target: Solution) -> Evaluation:
        """Evaluates the model on a pair that is already solved."""
        prediction = checked_solve(self.model, model_input)
        parts = _Parts(model_input, model_input, prediction.value, target.value)
        return self._evaluation(parts, _joint_status(target, prediction))

    def each(self, xs: PyTree[Array], wanted: Bool[Array, " count"]) -> Evaluation:
        """Evaluates at several inputs of one sample. Those that are not `wanted` mean nothing."""
        solutions = _solve_each(self.oracle, xs, wanted)
        model_inputs, targets = jax.vmap(self.oracle.split)(xs, solutions.value)
        predictions = _solve_each(self.model, model_inputs, wanted)
        parts = _Parts(xs, model_inputs, predictions.value, targets)
        return jax.vmap(self._evaluation)(parts, _joint_status(solutions, predictions))

    def vjp(
        self,
        x: PyTree[Array],
        fn: Callable[[Evaluation], PyTree[Array]] = _RESIDUAL,
        *,
        free: Bool[Array, " size"] | None = None,
    ) -> tuple[Evaluation, PyTree[Array], Callable[..., Gradient]]:
        """The evaluation at x, `fn` of it, and the pullback of `fn` to x. It solves once.

        The pullback takes a cotangent. With `wanted=False`, code outside JAX is not called for it.
        It is zero for the entries of x that are not `free`, whatever the adjoints return there.
        """
        solution, through_oracle = _solve_with_pullback(self.oracle, x)
        (model_input, target), through_split = integers.vjp(self.oracle.split, x, solution.value)
        prediction, through_model = _solve_with_pullback(self.model, model_input)
        status = _joint_status(solution, prediction)
        parts = _Parts(x, model_input, prediction.value, target)
        value, through_fn = integers.vjp(lambda parts: fn(self._evaluation(parts, status)), parts)

        def pullback(w: PyTree[Array], wanted: Any = True) -> Gradient:
            (cotangents,) = through_fn(w)
            from_model = only_if(wanted, through_model)(cotangents.prediction)
            d_model_input = trees.add(cotangents.model_input, from_model.value)
            from_split, d_solution = through_split((d_model_input, cotangents.target))
            from_oracle = only_if(wanted, through_oracle)(d_solution)
            total = trees.add(cotangents.input, from_split, from_oracle.value)
            if free is not None:
                total = trees.unflatten(jnp.where(free, trees.flatten(total), 0), total)
            known = Solution(total).checked(
                status, from_oracle.status, from_model.status, nonfinite=Status.GRADIENT_FAILED
            )
            responds = jnp.any(jnp.abs(trees.flatten(from_model.value)) > 0)
            differenced = None
            if not self.has_vjp:
                differenced = self._differenced(
                    x=_Linearised(x, known.value),
                    solution=_Linearised(solution.value, d_solution),
                    model_input=_Linearised(model_input, from_model.value),
                    prediction=_Linearised(prediction.value, cotangents.prediction),
                )
            return Gradient(known, responds | (not self.model.has_vjp), differenced)

        return self._evaluation(parts, status), value, pullback

    def jvp(
        self,
        x: PyTree[Array],
        v: PyTree[Array],
        fn: Callable[[Evaluation], PyTree[Array]] = _RESIDUAL,
    ) -> Solution:
        """The derivative of `fn` of the evaluation at x, along v. It needs `has_jvp`."""
        solution, d_solution = checked_jvp(self.oracle, x, v)
        (model_input, target), (d_model_input, d_target) = integers.jvp(
            self.oracle.split, (x, solution.value), (v, d_solution.value)
        )
        prediction, d_prediction = checked_jvp(self.model, model_input, d_model_input)
        status = _joint_status(solution, prediction)
        _, tangent = integers.jvp(
            lambda parts: fn(self._evaluation(parts, status)),
            (_Parts(x, model_input, prediction.value, target),),
            (_Parts(v, d_model_input, d_prediction.value, d_target),),
        )
        return Solution(tangent).checked(
            status, d_solution.status, d_prediction.status, nonfinite=Status.GRADIENT_FAILED
        )

    def model_is_constant(self, evaluation: Evaluation) -> Bool[Array, ""]:
        """Whether it predicts the same far away. Only then is a gradient of zero to be believed."""
        near = evaluation.model_input
        far = jax.tree.map(lambda leaf: 1.5 - 2 * leaf, integers.as_floats(near))
        elsewhere = trees.flatten(checked_solve(self.model, integers.restore(far, near)).value)
        prediction = trees.flatten(evaluation.prediction)
        return jnp.all(elsewhere.astype(prediction.dtype) == prediction)

    def _evaluation(self, parts: _Parts, status: Int[Array, ""]) -> Evaluation:
        dtype = trees.dtype_of(parts.input)
        return Evaluation(
            input=parts.input,
            model_input=parts.model_input,
            prediction=trees.cast(parts.prediction, dtype),
            target=trees.cast(parts.target, dtype),
            scale=trees.cast(
                scale_within_mask(self.oracle, self.output_scale, parts.target), dtype
            ),
            status=status,
        )

    def _differenced(
        self,
        *,
        x: _Linearised,
        solution: _Linearised,
        model_input: _Linearised,
        prediction: _Linearised,
    ) -> Differenced:
        """Adds the true changes of the outputs that have no VJP to what the VJPs predict.

        Noise calls for long steps, over which the solver curves. A good model curves alike, so
        beside a noisy solver it is differenced too, and the two errors cancel.
        """
        dtype = trees.dtype_of(x.value)
        differences_oracle = not self.oracle.has_vjp
        differences_model = not self.model.has_vjp or self.oracle.noise >= _NOISY
        oracle = self.oracle if differences_oracle else tasks.inputs_only(self.oracle)

        def rises(nearby: PyTree[Array], active: Bool[Array, ""]) -> Float[Array, " count"]:
            wanted = jnp.broadcast_to(active, batch_size(nearby, "nearby"))
            solved = _solve_each(oracle, nearby, wanted).value
            terms = [x.rises(nearby)]
            if differences_oracle:
                terms.append(solution.rises(solved))
            if differences_model:
                model_inputs, _ = jax.vmap(oracle.split)(nearby, solved)
                predictions = _solve_each(self.model, model_inputs, wanted).value
                terms += [prediction.rises(predictions), -model_input.rises(model_inputs)]
            return trees.add(*trees.cast(terms, dtype))

        noisy_outputs = []
        if differences_oracle:
            noisy_outputs.append(solution.weighted)
        if differences_model:
            noisy_outputs.append(prediction.weighted)
        return Differenced(rises, output_size=norm(noisy_outputs).astype(dtype))


def prepare_operator(
    error: ErrorOperator, xs: PyTree[Array], *, needs_jvp: bool = False
) -> ErrorOperator:
    """`prepare` for the model and the oracle together.

    With `needs_jvp`, it also finds out whether each really has the JVP that it declares.
    """
    error = off_other_meshes(error)
    with explaining_scalar_samples(xs):
        oracle = prepare(error.oracle, xs)
        model_inputs = _model_inputs_like(oracle, xs)
        model = prepare(error.model, model_inputs)
    if needs_jvp:
        oracle = with_true_jvp(oracle, trees.like_sample(xs))
        model = with_true_jvp(model, trees.like_sample(model_inputs))
    return trees.replace(error, model=model, oracle=oracle)


def _model_inputs_like(oracle: AbstractOracle, xs: PyTree[Array]) -> PyTree:
    if tasks.model_reads_input(oracle):
        return xs
    pair = jax.eval_shape(lambda x: label_one(oracle, x), trees.like_sample(xs))
    return trees.like_batch(pair.model_inputs)


def _joint_status(solution: Solution, prediction: Solution) -> Int[Array, ""]:
    return first_failure(solution.status, require(prediction.ok, Status.MODEL_NONFINITE))


def _solve_with_pullback(oracle: AbstractOracle, x: PyTree[Array]) -> tuple[Solution, Pullback]:
    """Without a VJP the pullback is zero, which leaves that path to finite differences."""
    if oracle.has_vjp:
        solution, pullback = checked_vjp(oracle, x)
        return solution, entrywise(pullback)
    return checked_solve(oracle, x), tasks.zero_pullback(x)


def _solve_each(
    oracle: AbstractOracle, xs: PyTree[Array], wanted: Bool[Array, " count"]
) -> Solution:
    def solve(x: PyTree[Array], is_wanted: Bool[Array, ""]) -> Solution:
        return checked_solve(only_if(is_wanted, oracle), trees.nan_unless(is_wanted, x))

    return map_calls(solve, xs, wanted, callee=oracle, entries=sample_size(xs))
