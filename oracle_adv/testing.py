"""Property tests of your own solver, for pytest. They need the `testing` extra."""

from collections.abc import Callable

import jax
from jaxtyping import PRNGKeyArray, PyTree

from .checking.oracle import TESTS, check_oracle
from .constraints.product import Constraints
from .core import trees
from .core.batches import as_batch, batch_size
from .core.extras import require_extra
from .oracles.protocol import AbstractOracle

require_extra("hypothesis", "testing", "`oracle_adv.testing`")

from hypothesis import HealthCheck, given, settings  # noqa: E402
from hypothesis import strategies as st  # noqa: E402

__all__ = ["oracle_tests"]

_KEYS = st.integers(0, 2**31 - 1).map(jax.random.key)


def oracle_tests(
    oracle: AbstractOracle,
    inputs: st.SearchStrategy | Callable | PyTree,
    *,
    constraint: Constraints | None = None,
    max_examples: int = 10,
    tolerance: float | None = None,
) -> type:
    """Makes a pytest class that runs each test of `check_oracle` on several inputs.

    Use it to keep your solver's derivatives under test as you change it. Assign the result to a
    name that starts with `Test`, in a file that pytest collects. Hypothesis picks the inputs, and
    they are the same in every run. A test that cannot decide at an input does not fail.

    Example:
        ```python
        from oracle_adv.testing import oracle_tests

        oracle = oa.ExternalOracle(np.sin, vjp=lambda x, w: np.cos(x) * w)
        TestSolver = oracle_tests(oracle, lambda key: jax.random.normal(key, (8,)))
        ```

    Args:
        oracle: The solver to test.
        inputs: A batch to pick from, a function from a JAX key to one input, or a Hypothesis
            strategy for one input.
        constraint: If given, no solve leaves its bounds or moves an entry that it pins. By default
            any input may be solved.
        max_examples: How many inputs, each with its own directions, each test tries. The default
            is 10.
        tolerance: The relative error that a derivative may have. The default is that of
            [`check_oracle`][oracle_adv.check_oracle].

    Returns:
        A class with one test method for each test of [`check_oracle`][oracle_adv.check_oracle].
    """
    strategy = _as_strategy(inputs)

    def make_test(name: str) -> Callable[[], None]:
        # The first example compiles the solver, which Hypothesis would take for a slow test.
        @settings(
            max_examples=max_examples,
            deadline=None,
            derandomize=True,
            suppress_health_check=[HealthCheck.too_slow],
        )
        @given(x=strategy, key=_KEYS)
        def test(x: PyTree, key: PRNGKeyArray) -> None:
            report = check_oracle(
                oracle,
                x,
                key=key,
                constraint=constraint,
                tolerance=tolerance,
                only=[name],
                quiet=True,
            )
            if report.failures:  # Some drawn inputs, such as zeros, leave a test undecided.
                raise AssertionError("\n".join(map(str, report.failures)))

        return test

    methods = {f"test_{name.replace(' ', '_')}": staticmethod(make_test(name)) for name in TESTS}
    return type("OracleTests", (), methods)


def _as_strategy(inputs: st.SearchStrategy | Callable | PyTree) -> st.SearchStrategy:
    """A strategy for one input, from any of the forms that `oracle_tests` takes."""
    if isinstance(inputs, st.SearchStrategy):
        return inputs
    if callable(inputs):
        return _KEYS.map(inputs)
    batch = as_batch(inputs, "inputs")
    indices = st.integers(0, batch_size(batch, "inputs") - 1)
    return indices.map(lambda index: trees.take(batch, index))
