"""A model's errors in a `Measure` at many inputs, and the worst case so far around each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import trees
from ..core.output_errors import Measure
from ..core.status import PerSample, Solution, Status
from ..execution.chunks import map_samples
from ..execution.devices import Devices
from ..oracles.error_operator import ErrorOperator, Evaluation, prepare_operator, residual
from ..oracles.labels import Labelled
from ..oracles.tasks import NoSolve
from .generalisation import GeneralisationError, error_of


class Scores(PerSample):
    """The error of each output, for a batch. Where the status is not `OK`, they are NaN.

    Attributes:
        errors: In the audit's measure.
        in_units: The root mean square errors, in each output's own units.
        status: A [`Status`][oracle_adv.Status] code.
    """

    errors: Float[np.ndarray, "batch errors"]
    in_units: Float[np.ndarray, "batch outputs"]
    status: Int[np.ndarray, " batch"]

    @property
    def overflows(self) -> Bool[np.ndarray, " batch"]:
        """Where the model's output is NaN or infinite."""
        return self.status == Status.MODEL_NONFINITE

    @property
    def error(self) -> Float[np.ndarray, " batch"]:
        """The error of the worst output: infinite if the model overflows, NaN if nothing solved."""
        errors = np.where(self.ok, self.errors.max(axis=1).astype(float), np.nan)
        return np.where(self.overflows, np.inf, errors)

    @property
    def badness(self) -> Float[np.ndarray, " batch"]:
        """`error` for comparisons. A failed solve shows nothing, so it ranks below any error."""
        return np.where(np.isnan(self.error), -1, self.error)

    def worst_first(self) -> Int[np.ndarray, " batch"]:
        """The rows, from the largest error down."""
        return np.argsort(-self.badness, stable=True)


class Cases(PerSample):
    """One input near each of some clean inputs, with what the solver and the model make of it.

    Attributes:
        sample: The position of each clean input among all those of the audit.
        inputs: The inputs.
        model_inputs: What the model reads for them.
        labels: The oracle's targets.
        predictions: The model's outputs.
        norms: The 2-norms of the error and of the target.
        scores: The errors. Where a case is the worst of several, each output has its largest.
    """

    sample: Int[np.ndarray, " batch"]
    inputs: PyTree[np.ndarray]
    model_inputs: PyTree[np.ndarray]
    labels: PyTree[np.ndarray]
    predictions: PyTree[np.ndarray]
    norms: GeneralisationError
    scores: Scores

    @property
    def status(self) -> Int[np.ndarray, " batch"]:
        """The status of each evaluation."""
        return self.scores.status

    def at(self, samples: Int[np.ndarray, " some"]) -> Cases:
        """The cases of these clean inputs. It needs `sample` to be in increasing order."""
        return trees.take(self, np.searchsorted(self.sample, samples))


def worst_of_each(*batches: Cases) -> Cases:
    """For each clean input, the worst of all its cases, in the order of the clean inputs."""
    cases = trees.concatenate(batches)
    order = np.lexsort((-cases.scores.badness, cases.sample))
    _, starts = np.unique(cases.sample[order], return_index=True)
    worst = trees.take(cases, order[starts])
    scores = Scores(
        errors=np.fmax.reduceat(cases.scores.errors[order], starts),
        in_units=np.fmax.reduceat(cases.scores.in_units[order], starts),
        status=worst.status,
    )
    return trees.replace(worst, scores=scores)


@dataclasses.dataclass(frozen=True)
class Judge:
    """Scores predictions. All its results are NumPy arrays, on which nothing needs compiling.

    Attributes:
        measure: Gives the error of each output.
        output_scale: Divides the error and the target in their 2-norms.
        chunk_size: The samples that one core or device takes at once.
        devices: To share the samples between.
    """

    measure: Measure
    output_scale: PyTree
    chunk_size: int
    devices: Devices

    def evaluate(
        self, model: Callable, sample: Int[np.ndarray, " batch"], inputs: PyTree, pairs: Labelled
    ) -> Cases:
        """Runs the model on inputs that are already solved."""
        error = prepare_operator(ErrorOperator(model, NoSolve()), pairs.model_inputs)
        targets = Solution(pairs.labels, pairs.status)
        predictions = self._map(_predict, error, pairs.model_inputs, targets)
        pairs = trees.replace(pairs, status=predictions.status)
        return self.compare(sample, inputs, pairs, predictions.value)

    def compare(
        self,
        sample: Int[np.ndarray, " batch"],
        inputs: PyTree,
        pairs: Labelled,
        predictions: PyTree,
    ) -> Cases:
        """Scores predictions that are already made. The pairs have the status of both."""
        shared = (self.measure, self.output_scale)
        scores, norms = self._map(_score, shared, predictions, pairs.labels, pairs.status)
        return Cases(  # pyright: ignore
            sample=sample,
            inputs=inputs,
            model_inputs=pairs.model_inputs,
            labels=pairs.labels,
            predictions=predictions,
            norms=norms,
            scores=scores,
        )

    def _map[T](self, fn: Callable[..., T], shared: Any, *batches: PyTree) -> T:
        return map_samples(
            fn, shared, *batches, chunk_size=self.chunk_size, devices=self.devices, on_host=True
        )


def _predict(error: ErrorOperator, model_input: PyTree[Array], target: Solution) -> Solution:
    evaluation = error.against(model_input, target)
    return Solution(evaluation.prediction, evaluation.status)


def _score(
    shared: tuple[Measure, PyTree],
    prediction: PyTree[Array],
    target: PyTree[Array],
    status: Int[Array, ""],
) -> tuple[Scores, GeneralisationError]:
    measure, output_scale = shared
    residual(prediction, target)  # It refuses shapes that do not match.
    evaluation = Evaluation(
        input=None,
        model_input=None,
        prediction=prediction,
        target=target,
        scale=trees.cast(output_scale, trees.dtype_of(target)),
        status=status,
    )
    found = measure(prediction, target), measure.in_units(prediction, target)
    # Two finite outputs can still differ by more than their dtype holds.
    found = jax.tree.map(lambda errors: jax.numpy.nan_to_num(errors, nan=np.inf), found)
    errors, in_units = trees.nan_unless(status == 0, found)
    return Scores(errors=errors, in_units=in_units, status=status), error_of(evaluation)  # pyright: ignore
