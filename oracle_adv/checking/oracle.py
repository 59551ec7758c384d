"""`check_oracle`: tests of a solver's determinism and derivatives, with likely causes."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ..constraints.product import Constraints, as_constraint
from ..constraints.protocol import AbstractConstraint, sample_radii
from ..core import integers, trees
from ..core.arguments import check_positive, check_type
from ..core.keys import as_key
from ..execution.tracing import trace_scope
from ..oracles.protocol import AbstractOracle
from .directions import MAX_PARTS_PER_LEAF
from .flat_oracle import FlatOracle
from .measurements import NUM_WEIGHTS, Combinations, Measurements
from .properties import TESTS, check_solve, count_steps
from .rows import repeat
from .surroundings import Surroundings

# These always run, and the others run only if they pass.
_PREREQUISITES = ("solve", "shapes")


@dataclasses.dataclass(frozen=True)
class Check:
    """The outcome of one test of [`check_oracle`][oracle_adv.check_oracle].

    Attributes:
        name: `"solve"`, `"shapes"`, `"determinism"`, `"linearity"`, `"dot product"` or `"taylor"`.
        passed: Whether the test passed. It is `None` if the test does not apply to this oracle, or
            cannot decide at this input.
        detail: What was measured and, on failure, the likely cause.
        undecided: Whether the test applies but cannot decide. Another input may settle it. The
            default is false.
    """

    name: str
    passed: bool | None
    detail: str
    undecided: bool = False

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: "skipped"}[self.passed]
        if self.undecided:
            verdict = "undecided"
        return f"{self.name:<12} {verdict:<9} {self.detail}"


@dataclasses.dataclass(frozen=True)
class OracleCheck:
    """What [`check_oracle`][oracle_adv.check_oracle] found. Print it for the outcome of every test.

    `ok` says that every test that applies has passed. An undecided test has confirmed nothing, so
    it makes `ok` false, but it is not among the `failures`.

    Attributes:
        checks: The outcome of each test that ran.
        num_solves: The solver calls that they took. A solve with its derivatives counts once.
    """

    checks: tuple[Check, ...]
    num_solves: int

    @property
    def failures(self) -> tuple[Check, ...]:
        """The tests that failed."""
        return tuple(check for check in self.checks if check.passed is False)

    @property
    def ok(self) -> bool:
        """Whether no test failed or was undecided."""
        return not self.failures and not any(check.undecided for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(str, self.checks))


@trace_scope()
def check_oracle(
    oracle: AbstractOracle,
    x: PyTree,
    *,
    key: PRNGKeyArray,
    constraint: Constraints | None = None,
    tolerance: float | None = None,
    only: Sequence[str] | None = None,
    quiet: bool = False,
) -> OracleCheck:
    """Tests a solver and its derivatives at one input, and prints what failed and why.

    Run it once when you connect a solver. A wrong adjoint raises no error, but sends attacks the
    wrong way. These are the tests:

    - `"solve"`: The input is solved.
    - `"shapes"`: Each derivative that the oracle claims exists, is finite and has the right shape.
    - `"determinism"`: A second solve gives the same output.
    - `"linearity"`: Each derivative is linear in its vector.
    - `"dot product"`: The VJP is the transpose of the JVP, so <J^T w, v> = <w, J v>.
    - `"taylor"`: Each derivative matches finite differences of the solver.

    A solver with no derivatives takes 3 solves. Any other takes about 45 in float32 and 60 in
    float64 for each array of the input, and twice that for a field with entries near zero.

    Example:
        ```python
        oracle = oa.ExternalOracle(np.sin, vjp=lambda x, w: -np.cos(x) * w)  # The sign is wrong.
        report = oa.check_oracle(oracle, np.array([0.3, 0.7]), key=jax.random.key(0))
        print([check.name for check in report.failures])  # -> ['taylor']
        ```

    Args:
        oracle: The solver to test.
        x: One typical input, with no batch axis.
        key: A random key, which draws the directions that are tested.
        constraint: If given, no solve leaves its bounds or moves an entry that it pins, and the VJP
            may return anything for such an entry. Its radius does not limit the tests. By default
            any input may be solved.
        tolerance: The relative error that a derivative may have. The default is 2e-3 in float32
            and 1e-5 in float64, or 100 times the oracle's `noise` if that is more.
        only: The tests to run, out of `"determinism"`, `"linearity"`, `"dot product"` and
            `"taylor"`. The default is all of them. `"solve"` and `"shapes"` always run.
        quiet: Whether to print nothing. By default it prints the tests that fail or are undecided.

    Returns:
        The outcome of each test. It is true in an `if` unless a test failed.
    """
    check_type("oracle", oracle, AbstractOracle, "FunctionOracle(function)")
    if tolerance is not None:
        check_positive("tolerance", tolerance)
    x = jax.device_get(trees.as_floats(x, "x"))
    radius = 1.0
    if constraint is not None:
        constraint, radius = _constraint_at(as_constraint(constraint), x)
    report = run_checks(
        oracle,
        x,
        key=as_key(key),
        constraint=constraint,
        radius=radius,
        tolerance=tolerance,
        only=only,
    )
    if not quiet:
        for check in report.checks:
            if check.passed is False or check.undecided:
                print(check)
    return report


def most_solves_to_check(oracle: AbstractOracle, x: PyTree) -> int:
    """The most solves that all the tests take at an input with these shapes and dtypes."""
    at_input_and_again = 3
    if not (oracle.has_vjp or oracle.has_jvp):
        return at_input_and_again
    # A part has two directions. The output's dtype can only make the precision coarser.
    leaves = integers.other_leaves(x)
    single_precision = any(leaf.dtype.itemsize <= 4 for leaf in leaves)
    for_each_part = 2 * (2 * count_steps(single_precision) + oracle.has_jvp)
    num_parts = sum(min(leaf.size, MAX_PARTS_PER_LEAF) for leaf in leaves)
    # Linearity, the dot product, and the search for the cause of a failure take these.
    products = 3 * oracle.has_vjp + (len(Combinations._fields) + 2 + NUM_WEIGHTS) * oracle.has_jvp
    return at_input_and_again + products + num_parts * for_each_part


@trace_scope()
def run_checks(
    oracle: AbstractOracle,
    x: PyTree,
    *,
    key: PRNGKeyArray,
    constraint: AbstractConstraint | None = None,
    radius: ArrayLike = 1.0,
    tolerance: float | None = None,
    only: Sequence[str] | None = None,
    chunk_size: int | None = None,
) -> OracleCheck:
    """`check_oracle` without the printing, for an input that the constraint is known to allow.

    A caller that uses the solver too passes its own `chunk_size`, so that both share the compiled
    solver. The default is the chunk size of a usual batch of such inputs.
    """
    wanted = _wanted_tests(only)
    if trees.coarsest_eps(x) > np.finfo(np.float32).eps:
        raise TypeError(
            "Half precision is too coarse to test a derivative in. Pass `x` as float32."
        )

    solver = FlatOracle(oracle, Surroundings(constraint, x, radius), chunk_size)
    measurements = Measurements(solver, key, tolerance)
    checks = []
    for name, test in {"solve": check_solve, **TESTS}.items():
        if name not in wanted:
            continue
        verdict = test(measurements)
        checks.append(Check(name, verdict.passed, verdict.detail, undecided=verdict.undecided))
        if name in _PREREQUISITES and verdict.passed is False:
            break
    return OracleCheck(tuple(checks), solver.rows.num_solves)


def _constraint_at(constraint: AbstractConstraint, x: PyTree) -> tuple[AbstractConstraint, Array]:
    """Checks x against the constraint. Any of its radii will do, since the tests keep to none."""
    batch = repeat(x, 1)
    constraint = constraint.with_radius(np.max(constraint.radius))
    (radius,) = sample_radii(constraint, batch)
    return constraint.for_samples(batch, 0), radius


def _wanted_tests(only: Sequence[str] | None) -> set[str]:
    if only is None:
        only = list(TESTS)
    elif isinstance(only, str):
        only = [only]
    for name in only:
        if name not in TESTS and name not in _PREREQUISITES:
            raise ValueError(f"`only` names {name!r}, but the tests are {list(TESTS)}.")
    return {*_PREREQUISITES, *only}
