"""Telling a solver which samples need no solve."""

from jaxtyping import Array, ArrayLike, Bool, PyTree

from ..core import trees


def skip_unless(active: Bool[ArrayLike, ""], argument: PyTree[Array]) -> PyTree[Array]:
    """Marks the argument of a solver call, so that the solver skips it unless it is `active`.

    Under `vmap` the samples of a chunk go through a loop together, and so the solver is called for
    those that have finished or failed too. A skipped call gives NaN and a status other than `OK`.
    """
    return trees.nan_unless(active, argument)
