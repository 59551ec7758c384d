"""The tests of `check_oracle`, one for each property that an oracle should have."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core import trees
from ..core.status import Status
from ..core.taylor import Remainder
from ..oracles import tasks
from ..oracles.derivatives import why_no_jvp, why_no_vjp
from ..oracles.paid import solving_again
from .causes import likely_cause, relative_gap
from .directions import LONGEST_STEP
from .measurements import TINY, Derivative, Measurements
from .rows import InputRows


class Verdict(NamedTuple):
    """The outcome of a test. The fields are those of `Check`."""

    passed: bool | None
    detail: str
    undecided: bool = False


_NO_DERIVATIVES = Verdict(None, "It has no derivatives.")
_NEGLIGIBLE = 0.05


def check_solve(measured: Measurements) -> Verdict:
    """The oracle solves the input."""
    solution = measured.solver.solution
    if solution.ok:
        return Verdict(True, f"The output has shape {trees.shapes(solution.value)}.")
    return Verdict(False, _explain(measured, Status(int(solution.status))))


def check_shapes(measured: Measurements) -> Verdict:
    """Each derivative that the oracle claims exists, is finite, and has the right shape."""
    if not measured.derivatives:
        return _NO_DERIVATIVES
    solver = measured.solver
    for derivative in measured.derivatives:
        why_missing = why_no_vjp if derivative == "VJP" else why_no_jvp
        reason = why_missing(solver.rows.prepared, solver.x)
        if reason is not None:
            return Verdict(
                False,
                f"It claims a {derivative}, but has none: pass `{derivative.lower()}=False`. "
                f"JAX says: {reason}",
            )
        product = measured.first_product(derivative)
        shape = trees.shapes(product.value)
        needed = trees.shapes(solver.x if derivative == "VJP" else solver.solution.value)
        if shape != needed:
            return Verdict(False, f"The {derivative} has shape {shape}, but needs {needed}.")
        if not product.ok:
            explanation = _explain(measured, Status(int(product.status)))
            return Verdict(False, f"The {derivative} failed with {explanation}")
    return Verdict(True, f"{' and '.join(measured.derivatives)}: finite, and of the right shape.")


def _explain(measured: Measurements, status: Status) -> str:
    solver = measured.solver
    return f"{status.name}. {solver.oracle.advice(solver.x, status)}".strip()


def check_determinism(measured: Measurements) -> Verdict:
    """The input gives the same output again, when it follows another input in a batch."""
    solver = measured.solver
    other_change = 1e-2 * measured.directions[0]
    with solving_again(solver.oracle):  # A store would answer with the first output.
        _, again = solver.solve(np.stack([other_change, np.zeros_like(other_change)]))
    gap = relative_gap(again, solver.flat_y)
    detail = f"A second solve differs by {gap:.1e}."
    if gap <= max(measured.tolerance / 4, 10 * solver.oracle.noise):
        return Verdict(True, detail)
    return Verdict(
        False,
        f"{detail} The solver is random, keeps state between calls, or mixes the samples of a "
        "batch. If this is its tolerance, give it as `noise`.",
    )


def check_linearity(measured: Measurements) -> Verdict:
    """Each derivative is linear in its vector."""
    if not measured.derivatives:
        return _NO_DERIVATIVES
    worst = 0.0
    for derivative in measured.derivatives:
        for fault, gap in _gaps_from_linear(measured, derivative).items():
            if not gap <= measured.tolerance:  # A gap of NaN fails too.
                return Verdict(False, f"The {derivative} {fault} The relative gap is {gap:.1e}.")
            worst = max(worst, gap)
    return Verdict(True, f"Within {worst:.1e}.")


def _gaps_from_linear(measured: Measurements, derivative: Derivative) -> dict[str, float]:
    """How far the derivative is from linear in three ways, each under its likely cause."""
    solver = measured.solver
    if derivative == "VJP":
        rounding = measured.slope_rounding / (np.abs(solver.flat_x).max() or 1)
    else:
        rounding = measured.eps * float(np.linalg.norm(solver.flat_y))
    images = measured.combinations(derivative)
    additivity = relative_gap(images.mixed, 2 * images.a - 3 * images.b, 20 * rounding)
    scaling = relative_gap(images.tiny / TINY, images.a, 20 * rounding)
    at_zero = 1.0 if np.any(images.zero != 0) else 0.0
    return {
        "is not additive. It may overwrite its arguments, or swap them.": additivity,
        f"changes when its vector is scaled by {TINY}. It may use an absolute tolerance.": scaling,
        "of zero is not zero. It may divide by the vector's norm.": at_zero,
    }


def check_dot_product(measured: Measurements) -> Verdict:
    """The VJP is the transpose of the JVP."""
    if len(measured.derivatives) < 2:
        return Verdict(None, "It needs both a VJP and a JVP.")
    by_vjp = measured.slopes("VJP", measured.directions)
    by_jvp = measured.slopes("JVP", measured.directions)
    gap = relative_gap(by_vjp, by_jvp, measured.slope_rounding)
    detail = f"<J^T w, v> and <w, J v> differ by {gap:.1e}."
    if gap <= measured.tolerance:
        return Verdict(True, detail)
    transposed = measured.transposed_slopes("VJP", measured.directions)
    cause = likely_cause(claim=by_vjp, truth=by_jvp, transposed=transposed)
    return Verdict(False, f"{detail} Against the JVP, the VJP {cause}")


def check_taylor(measured: Measurements) -> Verdict:
    """Each derivative matches finite differences, in each part of the input."""
    oracle = measured.solver.oracle
    if not tasks.exact_derivatives(oracle) or tasks.detaches(oracle):
        return Verdict(
            None, "Its derivatives are borrowed or detached, so they are not meant to match."
        )
    if not measured.derivatives:
        return _NO_DERIVATIVES
    if not measured.directions_by_part:
        return Verdict(None, "The constraint allows no small change of this input.")

    details = []
    confirmed = 0.0  # The largest slope that was confirmed.
    open_parts = {}  # For each part that was not, how large its slope may be.
    for part, vs in measured.directions_by_part.items():
        remainder = _measure_remainder(measured, vs)
        for derivative in measured.derivatives:
            claim = measured.slopes(derivative, vs)
            matches = remainder.matches(claim, measured.tolerance)
            if matches is None:
                details.append(f"{derivative} in {part}: undecided.")
                open_parts[part] = remainder.largest_slope(claim)
                continue
            gap = relative_gap(claim, remainder.slope)
            detail = f"{derivative} in {part}: {remainder.describe_order(claim)}, off by {gap:.1e}."
            if not matches:
                transposed = measured.transposed_slopes(derivative, vs)
                cause = likely_cause(claim=claim, truth=remainder.slope, transposed=transposed)
                return Verdict(False, f"{detail} The remainder should be of order 2. It {cause}")
            details.append(detail)
            confirmed = max(confirmed, float(np.linalg.norm(claim)))

    # A part that the output hardly depends on has no clear slope, and needs none.
    unclear = [part for part, slope in open_parts.items() if not slope <= _NEGLIGIBLE * confirmed]
    if not unclear:
        return Verdict(True, " ".join(details))
    return Verdict(
        None,
        f"Finite differences give no clear slope in {unclear[0]} at this input. The solver is "
        "flat, noisy or failing near it, or rounding hides its change. Try another, or float64.",
        undecided=True,
    )


def count_steps(single_precision: bool) -> int:
    """How many step sizes the Taylor test tries before rounding takes over."""
    return 8 if single_precision else 12


def _measure_remainder(measured: Measurements, vs: InputRows) -> Remainder:
    """Solves on both sides of the input along each v, at ever shorter steps."""
    solver = measured.solver
    steps = LONGEST_STEP / 4.0 ** np.arange(count_steps(measured.single_precision))
    changes = (steps[:, None, None] * vs).reshape(-1, solver.flat_x.size)
    outputs = solver.solve(np.concatenate([changes, -changes]))
    rises = (outputs - solver.flat_y) @ measured.weights.T
    ahead, behind = rises.reshape(2, len(steps), len(vs), -1)
    return Remainder(steps, ahead=ahead, behind=behind, rounding=measured.slope_rounding / 2)


# In the order in which they run, after `check_solve`.
TESTS: dict[str, Callable[[Measurements], Verdict]] = {
    "shapes": check_shapes,
    "determinism": check_determinism,
    "linearity": check_linearity,
    "dot product": check_dot_product,
    "taylor": check_taylor,
}
