"""What every stage of an audit is given: the models, the oracle, the inputs and the chunk size."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray, PyTree

from ..constraints.product import AbstractProduct
from ..constraints.protocol import AbstractConstraint
from ..constraints.resolution import inputs_and_radii
from ..core import trees
from ..core.batches import batch_size
from ..core.keys import sample_keys
from ..execution.chunks import default_chunk_size
from ..execution.cores import count_workers
from ..execution.devices import Devices, as_mesh, count
from ..execution.switches import host_switches
from ..oracles.error_operator import ErrorOperator, prepare_operator
from ..oracles.protocol import AbstractOracle

Indices = Int[np.ndarray, " samples"]

_MAX_CPU_CHUNK = 16


@dataclasses.dataclass(frozen=True)
class Setup:
    """The checked arguments of an audit. No stage changes them.

    Attributes:
        models: The models, by name.
        oracle: The solver.
        xs: The clean inputs, as NumPy arrays.
        constraint: How far each input may move.
        radii: The constraint's radius at each input.
        keys: One key for each input.
        devices: To share the samples between.
        chunk_size: The samples that one core or device takes at once. All stages use this one
            size, even for a smaller batch, since each new size would compile the solver again.
    """

    models: Mapping[str, Callable]
    oracle: AbstractOracle
    xs: PyTree[np.ndarray]
    constraint: AbstractConstraint
    radii: Float[np.ndarray, " batch"]
    keys: Key[Array, " batch"]
    devices: Devices
    chunk_size: int

    @property
    def num_inputs(self) -> int:
        """The number of clean inputs."""
        return len(self.radii)

    @property
    def is_design_space(self) -> bool:
        """Whether the constraint gives some entries a range, and not a distance from the input."""
        constraint = self.constraint_at(0)
        ranged = jax.eval_shape(lambda x: constraint.around(x).ranged(x), self.inputs_at(0))
        return ranged is not None

    @property
    def solver_workers(self) -> int:
        """How many inputs a solver outside JAX works on at once. It is 1 for any other."""
        return max((switch.workers for switch in host_switches(self.oracle)), default=1)

    @property
    def solver_chunk_size(self) -> int | None:
        """The chunk size for plain solves. Several workers get each batch whole, to stay busy."""
        return None if has_several_workers(self.oracle) else self.chunk_size

    def inputs_at(self, indices: Indices | int) -> PyTree[np.ndarray]:
        """Some of the clean inputs."""
        return trees.take(self.xs, indices)

    def constraint_at(self, indices: Indices | int) -> AbstractConstraint:
        """The constraint for some of the clean inputs, whose masks and bounds may be their own."""
        return self.constraint.for_samples(self.xs, indices)

    def share_of(self, radii: Float[np.ndarray, " *batch"], share: float) -> np.ndarray:
        """A share of some radii. One that counts flips is rounded down, but a multiple is not."""
        is_count = self.constraint.discrete and not isinstance(self.constraint, AbstractProduct)
        return np.floor(share * radii) if is_count else share * radii

    def keys_at(self, indices: Indices | int) -> PRNGKeyArray:
        """The keys of some inputs. NumPy picks them, since indexing in JAX would compile."""
        bits = np.asarray(jax.random.key_data(self.keys))[indices]
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(self.keys))

    def samples_at_once(self, *, timed: bool) -> int:
        """How many samples to hand to one call of `attack`.

        The clock can be read only between calls. Cores may have to take their chunks in turn, so
        a call that is `timed` gets one chunk for each device, and not one for each core.
        """
        mesh = as_mesh(self.devices)
        if timed or mesh is not None:
            return self.chunk_size * count(mesh)
        return self.chunk_size * count_workers()


def make_setup(
    models: Mapping[str, Callable],
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    *,
    key: PRNGKeyArray,
    samples: int,
    devices: Devices,
) -> Setup:
    """Checks an audit's arguments against each other, and chooses its chunk size."""
    xs, radii = inputs_and_radii(constraint, xs)
    operators = {
        name: prepare_operator(ErrorOperator(model, oracle), xs) for name, model in models.items()
    }
    keys = sample_keys(key, batch_size(xs, "xs"))
    xs = jax.tree.map(np.array, xs)  # The result keeps them, so they are a copy.
    return Setup(
        models=models,
        oracle=oracle,
        xs=xs,
        constraint=constraint,
        radii=np.asarray(radii),
        keys=keys,
        devices=devices,
        chunk_size=choose_chunk_size(list(operators.values()), xs, samples),
    )


def has_several_workers(code: PyTree) -> bool:
    """Whether an oracle or a model runs outside JAX, on workers that small chunks leave idle."""
    return any(switch.takes_all for switch in host_switches(code))


def choose_chunk_size(operators: list[ErrorOperator], xs: PyTree[np.ndarray], samples: int) -> int:
    """A chunk that suits the attacks, which are most of the work."""
    if has_several_workers(operators):
        return min(default_chunk_size(xs, operators), batch_size(xs, "xs"))
    chunk_size = min(default_chunk_size(xs, operators), samples, batch_size(xs, "xs"))
    return min(chunk_size, _MAX_CPU_CHUNK) if jax.default_backend() == "cpu" else chunk_size
