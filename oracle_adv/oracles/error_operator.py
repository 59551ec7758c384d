"""The error operator E = F - G, which attacks, metrics and training all share."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import trees
from ..core.arguments import check_positive, check_type
from ..core.frameworks import check_model, inference
from ..core.norms import norm
from ..core.status import Solution, Status, first_failure, require
from .calls import Pullback, checked_jvp, checked_solve, checked_vjp
from .function import FunctionOracle
from .protocol import AbstractOracle, NoSolve


def residual(prediction: PyTree[Array], target: PyTree[Array], scale: PyTree = None) -> PyTree:
    """(prediction - target) / scale in the target's dtype. It never broadcasts."""
    if trees.shapes(prediction) != trees.shapes(target):
        raise ValueError(
            f"The model returns shape {trees.shapes(prediction)} for one sample, but its target "
            f"has shape {trees.shapes(target)}. `Adapted(model, post=...)` can reshape it."
        )
    return scaled(jax.tree.map(lambda p, t: p.astype(t.dtype) - t, prediction, target), scale)


def scaled(output: PyTree[Array], scale: PyTree) -> PyTree[Array]:
    """One output over an `output_scale`, which may be `None`."""
    if scale is None:
        return output
    return jax.tree.map(jnp.divide, output, trees.broadcast_like(scale, output, "output_scale"))


class Evaluation(eqx.Module):
    """The model and the oracle at one input.

    Attributes:
        input: The input x.
        model_input: What the model read: x itself, except in a `Rollout`.
        prediction: The model's output.
        target: The oracle's output, or `None` where the objective needs none.
        scale: The `output_scale` that divides differences of outputs, or `None`.
        status: Whether both outputs are valid.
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


class Gradient(eqx.Module):
    """A pullback through the error operator, as far as the model and the oracle can supply it.

    Attributes:
        known: The sum over the paths that have a VJP, shaped like x.
        model_responds: Whether the model's VJP is anything but zero. True if it has none.
        unknown: `None` if every path has a VJP. Else a function of a nearby input, zero at x,
            whose gradient at x is the missing part.
    """

    known: Solution
    model_responds: Bool[Array, ""]
    unknown: Callable[[PyTree[Array]], Float[Array, ""]] | None


class _Model(FunctionOracle):
    """A model under the oracle protocol."""

    def __init__(self, model: Callable):
        super().__init__(model)

    @property
    def calls_solver(self) -> bool:
        return False


class ErrorOperator(eqx.Module):
    """E(x) = F(model input) - target, for one sample.

    The model runs in inference mode. Outputs take the input's dtype.

    Args:
        model: Any callable on one sample. An oracle also serves, which is how a model without a
            VJP declares that.
        oracle: The solver.
        output_scale: Divides the residual, for outputs of mixed units.
    """

    model: AbstractOracle
    oracle: AbstractOracle
    output_scale: PyTree

    def __init__(self, model: Callable, oracle: AbstractOracle, output_scale: PyTree = None):
        check_type("oracle", oracle, AbstractOracle, "FunctionOracle(function)")
        check_model(model)
        model = inference(model)
        self.model = model if isinstance(model, AbstractOracle) else _Model(model)
        self.oracle = oracle
        self.output_scale = trees.parameters(output_scale)
        for leaf in jax.tree.leaves(self.output_scale):
            check_positive("output_scale", leaf)

    @property
    def has_vjp(self) -> bool:
        """Whether both the model and the oracle have a VJP."""
        return self.model.has_vjp and self.oracle.has_vjp

    @property
    def has_jvp(self) -> bool:
        """Whether both the model and the oracle have a JVP."""
        return self.model.has_jvp and self.oracle.has_jvp

    def prepare(self, xs: PyTree[Array]) -> int:
        """Shows a batch to both, as [`AbstractOracle.prepare`][oracle_adv.AbstractOracle] says."""
        reads_xs = isinstance(self.oracle.inputs_only(), NoSolve)
        return max(self.oracle.prepare(xs), self.model.prepare(xs) if reads_xs else 1)

    def using(self, oracle: AbstractOracle) -> "ErrorOperator":
        """The same model against another oracle."""
        return eqx.tree_at(lambda error: error.oracle, self, oracle)

    def __call__(self, x: PyTree[Array]) -> Evaluation:
        """Evaluates both at x."""
        solution = checked_solve(self.oracle, x)
        model_input, target = self.oracle.split(x, solution.value)
        prediction = checked_solve(self.model, model_input)
        status = _joint_status(solution, prediction)
        return self._evaluation((x, model_input, prediction.value, target), status)

    def vjp(
        self, x: PyTree[Array], fn: Callable[[Evaluation], PyTree[Array]] = lambda e: e.residual
    ) -> tuple[Evaluation, PyTree[Array], Callable[[PyTree[Array]], Gradient]]:
        """The evaluation at x, `fn` of it, and the pullback of `fn` to x. It solves once."""
        solution, through_oracle = _solve_with_pullback(self.oracle, x)
        (model_input, target), through_split = jax.vjp(self.oracle.split, x, solution.value)
        prediction, through_model = _solve_with_pullback(self.model, model_input)
        status = _joint_status(solution, prediction)
        parts = (x, model_input, prediction.value, target)
        value, through_fn = jax.vjp(lambda parts: fn(self._evaluation(parts, status)), parts)

        def pullback(w: PyTree[Array]) -> Gradient:
            ((d_x, d_model_input, d_prediction, d_target),) = through_fn(w)
            from_model = through_model(d_prediction)
            d_model_input = trees.add(d_model_input, from_model.value)
            d_split, d_solution = through_split((d_model_input, d_target))
            from_oracle = through_oracle(d_solution)
            known = Solution(trees.add(d_x, d_split, from_oracle.value)).checked(
                status, from_oracle.status, from_model.status, nonfinite=Status.GRADIENT_FAILED
            )

            def unknown(nearby: PyTree[Array]) -> Float[Array, ""]:
                oracle = self.oracle.inputs_only() if self.oracle.has_vjp else self.oracle
                moved = checked_solve(oracle, nearby).value
                changes = []
                if not self.oracle.has_vjp:
                    changes.append((d_solution, residual(moved, solution.value)))
                if not self.model.has_vjp:
                    moved = checked_solve(self.model, oracle.split(nearby, moved)[0]).value
                    changes.append((d_prediction, residual(moved, prediction.value)))
                weight, change = map(trees.flatten, zip(*changes, strict=True))
                return jnp.sum(weight * change).astype(trees.dtype_of(x))

            responds = jnp.any(trees.flatten(from_model.value) != 0) | (not self.model.has_vjp)
            return Gradient(known, responds, None if self.has_vjp else unknown)

        return self._evaluation(parts, status), value, pullback

    def jvp(
        self,
        x: PyTree[Array],
        v: PyTree[Array],
        fn: Callable[[Evaluation], PyTree[Array]] = lambda e: e.residual,
    ) -> Solution:
        """The derivative of `fn` of the evaluation at x, along v. It needs `has_jvp`."""
        solution, d_solution = checked_jvp(self.oracle, x, v)
        (model_input, target), (d_model_input, d_target) = jax.jvp(
            self.oracle.split, (x, solution.value), (v, d_solution.value)
        )
        prediction, d_prediction = checked_jvp(self.model, model_input, d_model_input)
        status = _joint_status(solution, prediction)
        _, tangent = jax.jvp(
            lambda *parts: fn(self._evaluation(parts, status)),
            (x, model_input, prediction.value, target),
            (v, d_model_input, d_prediction.value, d_target),
        )
        return Solution(tangent).checked(
            status, d_solution.status, d_prediction.status, nonfinite=Status.GRADIENT_FAILED
        )

    def model_is_constant(self, evaluation: Evaluation) -> Bool[Array, ""]:
        """Whether it predicts the same far away. Only then is a gradient of zero to be believed."""
        far = jax.tree.map(lambda a: 1.5 - 2 * a, evaluation.model_input)
        elsewhere = trees.flatten(checked_solve(self.model, far).value)
        prediction = trees.flatten(evaluation.prediction)
        return jnp.all(elsewhere.astype(prediction.dtype) == prediction)

    def against(self, model_input: PyTree[Array], target: Solution) -> Evaluation:
        """Evaluates the model on a pair that is already solved."""
        prediction = checked_solve(self.model, model_input)
        parts = (model_input, model_input, prediction.value, target.value)
        return self._evaluation(parts, _joint_status(target, prediction))

    def _evaluation(self, parts: tuple[PyTree, ...], status: Int[Array, ""]) -> Evaluation:
        x, model_input, prediction, target = parts
        outputs = trees.cast((prediction, target, self.output_scale), trees.dtype_of(x))
        return Evaluation(x, model_input, *outputs, status)


def _joint_status(solution: Solution, prediction: Solution) -> Int[Array, ""]:
    return first_failure(solution.status, require(prediction.ok, Status.MODEL_NONFINITE))


def _solve_with_pullback(oracle: AbstractOracle, x: PyTree[Array]) -> tuple[Solution, Pullback]:
    """Without a VJP the pullback is zero, which leaves that path to finite differences."""
    if oracle.has_vjp:
        return checked_vjp(oracle, x)
    return checked_solve(oracle, x), lambda w: Solution(jax.tree.map(jnp.zeros_like, x))
