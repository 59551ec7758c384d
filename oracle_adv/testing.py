"""Property tests of your own solver, for pytest. They need the `testing` extra."""

from collections.abc import Callable

import jax
from jaxtyping import PyTree

from .checking.oracle import TESTS, check_oracle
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
    max_examples: int = 10,
    tolerance: float | None = None,
) -> type:
    """A pytest class with one Hypothesis test for each test of `check_oracle`.

    Assign it to a name that starts with `Test`. The examples are the same in every run.

    Args:
        oracle: The solver.
        inputs: A batch to pick from, a function from a JAX key to one input, or a Hypothesis
            strategy for one input.
        max_examples: Inputs and directions for each test.
        tolerance: As in [`check_oracle`][oracle_adv.check_oracle].
    """
    if isinstance(inputs, st.SearchStrategy):
        strategy = inputs
    elif callable(inputs):
        strategy = _KEYS.map(inputs)
    else:
        batch = as_batch(inputs, "inputs")
        indices = st.integers(0, batch_size(batch, "inputs") - 1)
        strategy = indices.map(lambda index: trees.take(batch, index))

    def test_of(name: str) -> Callable:
        @settings(
            max_examples=max_examples,
            deadline=None,
            derandomize=True,
            suppress_health_check=[HealthCheck.too_slow],
        )
        @given(x=strategy, key=_KEYS)
        def test(x: PyTree, key: jax.Array) -> None:
            report = check_oracle(oracle, x, key=key, tolerance=tolerance, only=[name], quiet=True)
            if not report.ok:
                raise AssertionError("\n".join(map(str, report.failures)))

        return staticmethod(test)

    methods = {f"test_{name.replace(' ', '_')}": test_of(name) for name in TESTS}
    return type("OracleTests", (), methods)
