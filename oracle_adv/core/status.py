"""Per-sample status codes, and values that carry one."""

import enum
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from . import trees


class Status(enum.IntEnum):
    """What happened to one sample: success, or the reason for a failure.

    A sample that fails does not stop its batch. Results have an array `status`, which holds one of
    these codes for each sample as an `int32`, and an array `ok`, which is true where the code is
    `OK`. To learn what to do about a failed solve, call `oracle.explain(x)` on its input.

    Example:
        ```python
        pairs = oa.label(oa.FunctionOracle(jnp.log), np.array([[1.0], [-1.0]]))
        print(pairs.ok)  # -> [ True False]
        print(oa.Status.summarise(pairs.status))  # -> 1 NONFINITE
        ```

    Attributes:
        OK: Success.
        INVALID_INPUT: The input is not finite, or outside the oracle's or constraint's domain.
        NONFINITE: The solver produced NaN or infinity.
        UNSTABLE: A fixed time step is too large for this input.
        MAX_STEPS: The input needs more time steps than the limit.
        NOT_CONVERGED: An iteration did not reach its tolerance.
        FAILED: A user's solver reported failure.
        MODEL_NONFINITE: The model produced NaN or infinity.
        GRADIENT_FAILED: The value is good, but its derivative could not be computed.
        NO_GRADIENT: The model gave no gradient, so the attack could not search.
        UNDER_RESOLVED: The solver's grid is too coarse for this solution.
    """

    OK = 0
    INVALID_INPUT = 1
    NONFINITE = 2
    UNSTABLE = 3
    MAX_STEPS = 4
    NOT_CONVERGED = 5
    FAILED = 6
    MODEL_NONFINITE = 7
    GRADIENT_FAILED = 8
    NO_GRADIENT = 9
    UNDER_RESOLVED = 10

    @staticmethod
    def summarise(statuses: Int[ArrayLike, " *batch"]) -> str:
        """Counts the failures of a batch, as in `"2 UNSTABLE, 1 NONFINITE"`."""
        codes, counts = np.unique(np.asarray(statuses), return_counts=True)
        pairs = zip(codes.tolist(), counts.tolist(), strict=True)
        return ", ".join(f"{count} {Status(code).name}" for code, count in pairs if code)


def require(condition: Bool[ArrayLike, ""], otherwise: Status) -> Int[Array, ""]:
    """`OK` where the condition holds, else the given failure."""
    return jnp.where(condition, np.int32(Status.OK), np.int32(otherwise))


def first_failure(*statuses: Int[Array, ""]) -> Int[Array, ""]:
    """The first status that is not `OK`, or `OK`."""
    return functools.reduce(lambda a, b: jnp.where(a != 0, a, b), statuses)


def as_status(status: ArrayLike) -> Int[Array, ""]:
    """Reads a `Status` code, or a boolean that is true on success. Other codes are `FAILED`."""
    status = jnp.asarray(int(status) if isinstance(status, Status) else status)
    if status.dtype == bool:
        return require(status, Status.FAILED)
    status = status.astype(jnp.int32)
    return jnp.where((status >= 0) & (status < len(Status)), status, np.int32(Status.FAILED))


def valid_mean(values: ArrayLike, status: Int[ArrayLike, " batch"]) -> float:
    """The mean over the samples that succeeded, or NaN if none did."""
    values = np.asarray(values, np.float64)[np.asarray(status) == 0]
    return float(values.mean()) if values.size else float("nan")


class PerSample(eqx.Module):
    """A result with a `status` for each sample."""

    status: eqx.AbstractVar[Int[Array, " *batch"]]

    @property
    def ok(self) -> Bool[Array, " *batch"]:
        """Where the status is `OK`."""
        return self.status == 0


class Solution(PerSample):
    """A value or a derivative from an oracle, with the status of the solve that made it.

    The methods of an [`AbstractOracle`][oracle_adv.AbstractOracle] return these. Write
    `Solution(y)` for a success, or `Solution(y, converged)` if your solver can tell whether it
    worked. A value that holds NaN or infinity counts as a failure, whatever its status says.

    Attributes:
        value: An array, or a pytree of arrays.
        status: A [`Status`][oracle_adv.Status] code. It may be given as a boolean that is true on
            success. The default is `Status.OK`.
    """

    value: PyTree[Array]
    status: Int[Array, " *batch"]

    def __init__(self, value: PyTree[Array], status: ArrayLike = Status.OK):
        self.value = value
        self.status = as_status(status)

    def checked(self, *earlier: Int[Array, ""], nonfinite: Status = Status.NONFINITE) -> Solution:
        """One sample's solution with value and status in agreement: NaN exactly on failure.

        Args:
            *earlier: Statuses of the work that this depends on. They take precedence.
            nonfinite: The status for a value that claims success but is not finite.
        """
        finite = require(trees.all_finite(self.value), nonfinite)
        status = first_failure(*earlier, self.status, finite)
        return Solution(trees.nan_unless(status == 0, self.value), status)


def failed_unless[T](valid: Bool[ArrayLike, " batch"], results: T) -> T:
    """A batch of results, in which every status of a row that is not valid is `INVALID_INPUT`."""

    def has_status(node: Any) -> bool:
        return isinstance(node, PerSample) and "status" in vars(node)

    def mark(node: Any) -> Any:
        if not has_status(node):
            return node
        fields = failed_unless(valid, vars(node))  # It may hold further results.
        numpy = np if isinstance(node.status, np.ndarray) else jnp
        rows = numpy.reshape(valid, (-1, *[1] * (node.status.ndim - 1)))
        fields["status"] = numpy.where(rows, node.status, np.int32(Status.INVALID_INPUT))
        return trees.replace(node, **fields)

    return jax.tree.map(mark, results, is_leaf=has_status)
