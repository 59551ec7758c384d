"""Stored outputs: whether they are the oracle's, and pairs made from them."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.batches import as_batch, as_rows, batch_size
from ..core.errors import Argument, ArgumentError
from ..core.output_errors import per_entry
from ..core.precision import check_batch
from ..execution.devices import Devices
from ..oracles import tasks
from ..oracles.labels import Labelled, describe_failures, label
from ..oracles.protocol import AbstractOracle
from .gaps import Gaps, largest_gaps

Wording = tuple[str | Argument, ...]  # The pieces of a message, as `ArgumentError` takes them.

_CHECKED = 8
_POPULATION = 256  # The stored outputs that show how much each output varies.


@dataclasses.dataclass(frozen=True)
class DatasetCheck:
    """What [`check_dataset`][oracle_adv.check_dataset] found. Print it for the verdict in words.

    Attributes:
        ok: Whether the two solve the same problem.
        indices: The positions of the samples that were solved.
        gaps: For each of those, the root mean square difference in `output`, beyond rounding, as
            a share of that output's spread. It is NaN where the solve failed.
        message: The verdict and, on a mismatch, its likely cause.
        output: The name of the output that differs most. It is `None`, the default, if the relative
            error of whole samples is larger still, and `gaps` then holds that.
    """

    ok: bool
    indices: Int[np.ndarray, " samples"]
    gaps: Float[np.ndarray, " samples"]
    message: str
    output: str | None = None
    # The same verdict for an error, with the arguments that it names as data.
    _wording: Wording = dataclasses.field(default=(), repr=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


def check_dataset(
    oracle: AbstractOracle,
    inputs: PyTree,
    outputs: PyTree,
    *,
    samples: int = _CHECKED,
    tolerance: float = 0.01,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> DatasetCheck:
    """Tests whether stored outputs are those that the oracle gives for the stored inputs.

    If a model's data came from another equation or other units, an attack would report that
    difference as the model's error. This function solves a few inputs from all over the set,
    compares the outputs, and names the likely cause of a mismatch.

    Each output (an array, a channel, or an entry of a short vector) is judged on its own, against
    its standard deviation over the set. So neither an offset nor a larger output can hide a
    mismatch.

    Example:
        ```python
        inputs = np.random.default_rng(0).normal(size=(20, 32))
        oracle = oa.FunctionOracle(jnp.sin)
        print(oa.check_dataset(oracle, inputs, np.sin(inputs)).ok)  # -> True
        print(oa.check_dataset(oracle, inputs, 1000 * np.sin(inputs)).ok)  # -> False
        ```

    Args:
        oracle: The solver that the data is meant to come from.
        inputs: The stored inputs, with the batch on the leading axis.
        outputs: Their stored targets.
        samples: How many inputs to solve. The default is 8.
        tolerance: The largest mean gap that passes, as a share of an output's spread.
            The default is 1%.
        chunk_size: The samples that one core or device solves at once. By default it suits their
            size.
        devices: The devices to share the samples between, such as `jax.devices()`. By default it
            uses one.

    Returns:
        The verdict, which is true in an `if` when the two match. Print it for the size and the
        likely cause of a mismatch.
    """
    check_count("samples", samples)
    check_positive("tolerance", tolerance)
    inputs = as_batch(inputs, "inputs")
    outputs = as_outputs(outputs, inputs, oracle)
    size = batch_size(inputs, "inputs")
    indices = _spread_over(size, samples)
    inputs, outputs = jax.device_get((inputs, outputs))
    inputs, stored = trees.take((inputs, outputs), indices)
    solved = jax.device_get(label(oracle, inputs, chunk_size=chunk_size, devices=devices))
    _check_shapes(stored, solved.labels)
    all_gaps = np.full(len(indices), np.nan)
    if not solved.ok.any():
        failures = describe_failures(oracle, inputs, solved.status)
        message = f"The oracle cannot solve the stored inputs: {failures}"
        return DatasetCheck(ok=False, indices=indices, gaps=all_gaps, message=message)

    stored, labels = trees.take((stored, solved.labels), solved.ok)
    population = trees.take(outputs, _spread_over(size, _POPULATION))
    if tasks.output_mask_of(oracle) is not None:
        stored, labels, population = (
            jax.tree.map(np.multiply, batch, _counted(batch, oracle))
            for batch in (stored, labels, population)
        )
    gaps = largest_gaps(
        stored,
        labels,
        population=population,
        grid_axes=tasks.grid_axes(oracle),
        noise=oracle.noise,
    )
    all_gaps[solved.ok] = gaps.values
    ok = bool(gaps.values.mean() <= tolerance)
    difference = f"differ from the oracle's by {_describe(gaps)} on {solved.ok.sum()} samples"
    if ok:
        verdict: Wording = (f"{difference}, so they match.",)
    else:
        if gaps.part is not None:
            stored, labels = gaps.part.of(stored), gaps.part.of(labels)
        cause = _likely_cause(oracle, stored, labels)
        verdict = (f"{difference}, so they solve another problem. ", *cause)
    return DatasetCheck(
        ok=ok,
        indices=indices,
        gaps=all_gaps,
        message=f"`outputs` {''.join(map(str, verdict))}",
        output=None if gaps.part is None else gaps.part.name,
        _wording=("The stored outputs ", *verdict),
    )


def _spread_over(size: int, most: int) -> Int[np.ndarray, " samples"]:
    return np.linspace(0, size - 1, min(most, size)).round().astype(int)


def _describe(gaps: Gaps) -> str:
    gap = gaps.values.mean()
    percentage = f"{gap:.3%}" if gap < 0.01 else f"{gap:.1%}"
    if gaps.part is None:
        return percentage
    return f"{percentage} of the {gaps.against} of `{gaps.part.name}`"


def raise_on_mismatch(check: DatasetCheck, *, purpose: str) -> None:
    """Raises unless the check passed, and says to what `purpose` the outputs can be left out."""
    if not check.ok:
        verdict = check._wording or (check.message,)
        raise ArgumentError(*verdict, f" {purpose}, pass ", Argument("outputs", None), ".")


def _counted(batch: PyTree, oracle: AbstractOracle) -> PyTree[np.ndarray]:
    """Which entries of one of these outputs count, by the oracle's mask."""
    weights = per_entry(tasks.output_mask_of(oracle), trees.take(batch, 0), "output_mask")
    return jax.tree.map(lambda leaf: leaf > 0, weights)


def _fill_gaps(outputs: PyTree, oracle: AbstractOracle) -> PyTree[np.ndarray]:
    """The outputs with zero for what is missing outside the oracle's mask, as in its own."""

    def fill(leaf: np.ndarray, counts: np.ndarray) -> np.ndarray:
        values = np.where(np.ma.getmaskarray(leaf), np.nan, np.asarray(leaf))
        return np.where(counts | np.isfinite(values), values, 0)

    outputs = jax.tree.map(np.asanyarray, outputs)
    batch_size(outputs, "outputs")  # It refuses what is no batch.
    return jax.tree.map(fill, outputs, _counted(outputs, oracle))


def as_outputs(outputs: PyTree, xs: PyTree[Array], oracle: AbstractOracle | None) -> PyTree[Array]:
    """Converts and checks the stored targets of a batch. They may have the oracle's gaps."""
    if oracle is not None and tasks.output_mask_of(oracle) is not None:
        outputs = _fill_gaps(outputs, oracle)
    outputs = as_batch(outputs, "outputs")
    num_outputs = batch_size(outputs, "outputs")
    num_inputs = batch_size(xs, "xs")
    if num_outputs != num_inputs:
        raise ArgumentError(
            Argument("outputs"), f" has {num_outputs} samples, but the inputs have {num_inputs}."
        )
    check_batch(outputs, "outputs", trees.dtype_of(xs))
    return trees.cast(outputs, trees.dtype_of(xs))


def stored_pairs(
    oracle: AbstractOracle | None, xs: PyTree[Array], outputs: PyTree[Array], count: int
) -> tuple[Labelled, int]:
    """The first `count` inputs paired with their stored targets, and the solves that this took.

    If there is an oracle, it raises unless the targets are that oracle's.
    """
    first_xs, first_outputs = trees.take((xs, outputs), slice(count))
    if oracle is None:
        status: Any = np.zeros(count, np.int32)
        return Labelled(model_inputs=first_xs, labels=first_outputs, status=status), 0
    check = check_dataset(oracle, xs, outputs)
    raise_on_mismatch(check, purpose="To use the oracle's own")
    # In a `Rollout` the model reads frames, which must be solved for even if the target is stored.
    feeder = tasks.inputs_only(oracle)
    fed = label(feeder, first_xs)
    solves = solves_for_stored_pairs(oracle, batch_size(xs, "xs"), count)
    return Labelled(model_inputs=fed.model_inputs, labels=first_outputs, status=fed.status), solves


def solves_for_stored_pairs(oracle: AbstractOracle, size: int, count: int) -> int:
    """The solves that `stored_pairs` takes for the first `count` of `size` inputs."""
    return min(_CHECKED, size) + (count if tasks.calls_solver(tasks.inputs_only(oracle)) else 0)


def _check_shapes(stored: PyTree[np.ndarray], solved: PyTree[np.ndarray]) -> None:
    stored_shape = trees.shapes(trees.take(stored, 0))
    solved_shape = trees.shapes(trees.take(solved, 0))
    if stored_shape != solved_shape:
        raise ArgumentError(
            "A sample of ",
            Argument("outputs"),
            f" has shape {stored_shape}, but the oracle's has {solved_shape}.",
        )


def _likely_cause(oracle: AbstractOracle, stored: PyTree, solved: PyTree) -> Wording:
    """The usual reason for outputs to differ in the way that these do."""
    stored_rows = as_rows(stored)
    solved_rows = as_rows(solved)
    gap = np.linalg.norm(stored_rows - solved_rows)
    factor = np.sum(solved_rows * stored_rows) / (np.sum(solved_rows**2) or 1)
    gap_after_scaling = np.linalg.norm(stored_rows - factor * solved_rows)
    if gap_after_scaling < 0.1 * gap and abs(factor - 1) > 0.005:
        return (
            f"They are close to {factor:.3g} times the oracle's: check units and source terms.",
        )
    offset = np.mean(stored_rows - solved_rows)
    gap_after_shifting = np.linalg.norm(stored_rows - offset - solved_rows)
    if stored_rows.size > 1 and gap_after_shifting < 0.1 * gap:
        return (f"They are close to the oracle's {offset:+.4g}: check units and reference values.",)
    grid = tasks.grid_of(oracle)
    if grid is not None and grid.periodic and _repeats_first_point(stored):
        advice = Argument("drop_endpoint", True)
        return ("Their grid stores both end points: load them with ", advice, ".")
    if grid is not None and not grid.periodic and _lacks_zero_edge(stored, solved):
        return ("They are not zero on the last edge, so their grid may leave out the boundary.",)
    return (
        "Check the oracle's parameters, length and time. A viscosity is often stored times pi, "
        "and a coarse grid alone can leave a gap: see `Resampled`.",
    )


def _repeats_first_point(fields: np.ndarray) -> bool:
    return np.allclose(fields[..., 0], fields[..., -1], rtol=1e-6, atol=1e-12)


def _lacks_zero_edge(stored: np.ndarray, solved: np.ndarray) -> bool:
    """Whether the solved fields are zero on the last edge, and the stored ones clearly are not."""
    if np.any(solved[..., -1]):
        return False
    return bool(np.abs(stored[..., -1]).max() > 0.01 * np.abs(stored).max())
