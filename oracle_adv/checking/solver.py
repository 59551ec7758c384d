"""What an audit must know about a solver before it searches: its noise, and its derivatives."""

import dataclasses

import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..execution.tracing import trace_scope
from ..oracles.derivatives import with_true_jvp
from ..oracles.protocol import AbstractOracle
from ..oracles.wrappers import with_noise
from . import noise
from .directions import draw_segment, generator
from .oracle import Check, OracleCheck, most_solves_to_check, run_checks
from .rows import RowOracle
from .surroundings import Surroundings, surroundings_of_each

_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class SolverExamination:
    """What `examine_solver` found.

    Attributes:
        oracle: The solver to search with. It is the one given, unless it is noisier than it says.
        noise: Its relative noise: the larger of what it declares and what was measured.
        check: The outcome of the tests of `check_oracle`, or `None` if they were not asked for.
        undecided: Whether it has a VJP that the tests could neither confirm nor refute.
        num_solves: The solver calls that all this took, with those of `check`.
    """

    oracle: AbstractOracle
    noise: float
    check: OracleCheck | None
    undecided: bool
    num_solves: int


def most_solves_to_examine(oracle: AbstractOracle, xs: PyTree, *, derivatives: bool) -> int:
    """The most solves that `examine_solver` takes for each input of a batch like this."""
    checks = most_solves_to_check(oracle, trees.like_sample(xs)) if derivatives else 0
    return noise.MOST_SOLVES + checks


@trace_scope()
def examine_solver(
    oracle: AbstractOracle,
    xs: PyTree[np.ndarray],
    constraint: AbstractConstraint,
    radii: Float[np.ndarray, " batch"],
    *,
    key: PRNGKeyArray,
    chunk_size: int | None,
    derivatives: bool,
) -> SolverExamination:
    """Measures a solver's noise if differences will be taken of it, and tests its derivatives.

    It works at the first input, and goes on to the next only for what that one leaves open.

    Args:
        oracle: The solver.
        xs: A few inputs that it can solve.
        constraint: The constraint for these inputs. No solve leaves its bounds or its mask.
        radii: The constraint's radius at each input.
        key: Draws the directions that are tested.
        chunk_size: That of the caller's other work, whose compiled solver this then shares.
        derivatives: Whether to run the tests of `check_oracle`. A failed test does not raise.
    """
    places = surroundings_of_each(constraint, xs, radii)
    solver = RowOracle(oracle, places[0].x, chunk_size)
    has_both = oracle.has_vjp and with_true_jvp(solver.prepared, places[0].x).has_jvp
    measured = 0.0 if has_both else _measure_noise(solver, places, key)

    # The tests see the oracle as declared: noise that was measured must not excuse randomness.
    check = _check_until_decided(oracle, places, key, chunk_size) if derivatives else None
    undecided = check is not None and any(test.undecided for test in check.checks)
    return SolverExamination(
        oracle=with_noise(oracle, measured),
        noise=max(oracle.noise, measured),
        check=check,
        undecided=undecided and oracle.has_vjp,
        num_solves=solver.num_solves + (0 if check is None else check.num_solves),
    )


def _measure_noise(solver: RowOracle, places: list[Surroundings], key: PRNGKeyArray) -> float:
    """The noise near the first input around which the solver works, or else zero."""
    rng = generator(key)
    for place in places:
        level = noise.measure_noise(solver, draw_segment(place, rng))
        if level is not None:
            return level
    return 0.0


def _check_until_decided(
    oracle: AbstractOracle, places: list[Surroundings], key: PRNGKeyArray, chunk_size: int | None
) -> OracleCheck:
    """Runs all the tests at the first input, and those that are undecided at the next."""
    checks: dict[str, Check] = {}
    num_solves = 0
    only = None
    for place in places:
        report = run_checks(
            oracle,
            place.x,
            key=key,
            constraint=place.constraint,
            radius=place.radius,
            tolerance=_TOLERANCE,
            only=only,
            chunk_size=chunk_size,
        )
        num_solves += report.num_solves
        if not report.checks[0].passed:
            # The input itself solves, so this is the point inside the bounds that stood in for it.
            checks.setdefault(
                "solve", dataclasses.replace(report.checks[0], passed=None, undecided=True)
            )
            continue
        checks.update((test.name, test) for test in report.checks)
        only = [test.name for test in checks.values() if test.undecided]
        if report.failures or not only:
            break
    return OracleCheck(tuple(checks.values()), num_solves)
