"""Starting points for restarts, chosen with forward passes of the model and no solves.

A model that is accurate on smooth inputs, as a hardened one is, fails worst where the whole radius
is spent on a few neighbouring entries. There is such a local maximum at nearly every place, and the
gradient at the clean input points at none of them. But most solvers damp a narrow, oscillating
change. So if it moves the model's output, that movement is nearly all error, and the model alone
tells which changes are promising. The solver still judges each start that the search tries.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.norms import normalise
from ..core.status import Status
from ..execution.loops import map_in_turn
from ..oracles import tasks
from ..oracles.error_operator import Evaluation, scale_within_mask
from .gradients import Landscape

Starts = Float[Array, "starts size"]

# The free entries are cut into sections with one start each, so that no two find the same maximum.
_SECTIONS = 12
_CANDIDATES = 8  # The random changes that are compared in each section.
_NARROWEST, _WIDEST = 1, 8  # The standard deviation of a change's envelope, in grid points.
_SHORTEST_GRID_AXIS = 16  # A shorter axis is taken to hold channels or parameters.


def has_field(x: PyTree[Array]) -> bool:
    """Whether an input has an array that is large enough for a change to be localised in it."""
    return any(_grid_axes(leaf.shape) for leaf in jax.tree.leaves(x))


def _grid_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length >= _SHORTEST_GRID_AXIS]


def screened_starts(
    landscape: Landscape,
    region: Region,
    clean: Evaluation | None,
    active: Bool[Array, ""],
    key: PRNGKeyArray,
) -> Starts:
    """Allowed points with a localised change each, from the most promising to the least.

    Args:
        landscape: The objective. Its model must read the input itself.
        region: The allowed points.
        clean: The evaluation at the clean input, if the objective needs it.
        active: False for a sample that has failed, for which no code outside JAX is called.
        key: Draws the changes.
    """
    error = landscape.error
    model_alone = error.using(tasks.inputs_only(error.oracle))

    def promise(evaluation: Evaluation, target: PyTree[Array]) -> Scalar:
        """The objective, if the solver's output were this target."""
        scale = scale_within_mask(error.oracle, error.output_scale, target)
        guess = trees.replace(
            evaluation, target=target, scale=trees.cast(scale, region.radius.dtype)
        )
        value = landscape.value(guess, clean)
        breaks_model = evaluation.status == int(Status.MODEL_NONFINITE)
        return jnp.select([breaks_model, jnp.isnan(value)], [jnp.inf, -jnp.inf], value)

    def best_of_section(section: Int[Array, ""]) -> tuple[Vector, Scalar]:
        points = _candidates(region, section, jax.random.fold_in(key, section))
        # The clean input goes along in every section, so that the model is compiled only once.
        inputs = jax.vmap(region.input)(jnp.concatenate([region.origin[None], points]))
        evaluations = model_alone.each(inputs, jnp.full(_CANDIDATES + 1, active))
        unchanged = trees.take(evaluations.prediction, 0)
        values = jax.vmap(lambda evaluation: promise(evaluation, unchanged))(evaluations)[1:]
        return points[jnp.argmax(values)], jnp.max(values)

    points, values = map_in_turn(best_of_section, jnp.arange(_SECTIONS, dtype=jnp.int32))
    return points[jnp.argsort(-values)]


def _candidates(
    region: Region, section: Int[Array, ""], key: PRNGKeyArray
) -> Float[Array, "candidates size"]:
    """Random points on the boundary, whose changes are centred in one section of the entries."""
    free = region.unit != 0
    dtype = region.radius.dtype
    num_free_so_far = jnp.cumsum(free, dtype=jnp.int32).astype(dtype)

    def candidate(uniform: Float[Array, " size+2"]) -> Vector:
        share = (section.astype(dtype) + uniform[0]) / _SECTIONS
        centre = jnp.argmax(num_free_so_far > share * num_free_so_far[-1]).astype(jnp.int32)
        width = _NARROWEST * (_WIDEST / _NARROWEST) ** uniform[1]
        # A high power makes a few entries stand out, as they do in the worst cases.
        noise = (2 * uniform[2:] - 1) ** 9
        change = _localise(jnp.where(free, noise, 0), region.x, centre, width)
        direction = normalise(region.constraint.allowed_part(region.x, change)).astype(dtype)
        return region.improve(region.origin, direction, region.radius)

    return jax.vmap(candidate)(jax.random.uniform(key, (_CANDIDATES, free.size + 2), dtype))


def _localise(noise: Vector, x: PyTree[Array], centre: Int[Array, ""], width: Scalar) -> Vector:
    """The rough part of the noise near one entry. It is zero in the other arrays of x."""
    pieces, offset = [], 0
    for leaf in jax.tree.leaves(x):
        size = math.prod(leaf.shape)
        field = noise[offset : offset + size].reshape(leaf.shape)
        holds_centre = (offset <= centre) & (centre < offset + size)
        pieces.append(jnp.where(holds_centre, _wave_packet(field, centre - offset, width), 0))
        offset += size
    return trees.flatten(pieces)


def _wave_packet(noise: Float[Array, " *shape"], centre: Int[Array, ""], width: Scalar) -> Array:
    """Noise under a Gaussian envelope around a flat index, less its local mean."""
    grid_axes = _grid_axes(noise.shape)
    if not grid_axes:
        return noise
    position = jnp.unravel_index(centre, noise.shape)
    packet = noise
    for axis in grid_axes:
        distance = jax.lax.broadcasted_iota(jnp.int32, noise.shape, axis) - position[axis]
        packet = packet * jnp.exp(-((distance.astype(noise.dtype) / width) ** 2) / 2)
    local_mean = packet
    for axis in grid_axes:
        neighbours = jnp.roll(local_mean, 1, axis) + jnp.roll(local_mean, -1, axis)
        local_mean = local_mean / 2 + neighbours / 4
    return packet - local_mean
