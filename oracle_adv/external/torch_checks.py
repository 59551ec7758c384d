"""Trying a PyTorch module on one input, before any of its results is believed.

PyTorch reports none of the faults that are looked for here. A random module, one that mixes the
samples of a batch, and a graph that misses a branch all give plausible numbers.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ..core import integers, trees
from ..core.batches import as_row
from ..core.errors import Argument, ArgumentError
from ..core.taylor import Remainder
from .torch_autograd import Autograd, Batch

_ROUNDING = 32  # Outputs may differ by so many units in the last place,
_NEGLIGIBLE = 1e-3  # or by this share of what is being measured.
_NEGLIGIBLE_ON_ACCELERATORS = 1e-2  # Their convolutions keep ten bits by default.
_NEARBY = 0.1  # How far trial inputs lie from the given one, in units of each entry's scale.
_STEPS = 0.04 / 4.0 ** np.arange(4)  # Of the finite differences, in the same units.
_PROJECTIONS = 4  # Random cotangents for each output.
_CONFIRMATIONS = 3  # A VJP must fail at this many inputs. At a single one, a kink may be to blame.


class Faults(NamedTuple):
    """Why each mode of derivative cannot be used, or `None` if it can."""

    vjp: str | None = None
    jvp: str | None = None


class Trial:
    """Tests of a module near one input.

    Args:
        autograd: Runs the module.
        x: A batch of one sample, on which the module works.
    """

    def __init__(self, autograd: Autograd, x: Batch):
        self.autograd = autograd
        self.x = x
        self.rng = np.random.default_rng(0)
        self.scales = jax.tree.map(_scale_of_entries, x)
        tensors = jax.tree.leaves(autograd.call.tensors(x))
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        self.eps = max(
            [autograd.torch.finfo(tensor.dtype).eps for tensor in floats],
            default=float(np.finfo(np.float32).eps),
        )
        is_on_cpu = tensors[0].device.type == "cpu"
        self.negligible = max(_NEGLIGIBLE if is_on_cpu else _NEGLIGIBLE_ON_ACCELERATORS, self.eps)

    def require_function_of_one_sample(self) -> None:
        """Raises if the module is random, or if a prediction depends on the rest of its batch."""
        first, second = self.x, self._nearby()
        # All batches have one size, so that the same kernels round in the same way.
        pairs = [(first, second), (first, second), (first, first), (second, second)]
        try:
            outputs = [self._values(trees.concatenate(pair)) for pair in pairs]
        except Exception:  # The module need not accept the nearby input, or a batch of two.
            return
        for mixed, again, firsts, seconds in zip(*outputs, strict=True):
            if mixed.shape[:1] != (2,):
                continue  # The caller reports that, with the shapes.
            rounding = min(_ROUNDING * self.eps, 0.03) * np.linalg.norm(mixed)
            allowed = max(rounding, self.negligible * np.linalg.norm(firsts[0] - seconds[1]))
            if np.linalg.norm(mixed - again) > allowed:
                raise ValueError(
                    "The PyTorch model is random, or keeps a state: in evaluation mode it gave two "
                    "results for one input. Look for noise, or for `F.dropout` without "
                    "`training=self.training`. Pass the module itself if you call its `forward`."
                )
            if np.linalg.norm(mixed - np.stack([firsts[0], seconds[1]])) > allowed:
                raise ArgumentError(
                    "The PyTorch model mixes the samples of a batch: a prediction changed with "
                    "the sample beside it. Look for a mean over all axes, a batch norm without "
                    "running statistics, or a missing `batch_first=True`. To run each sample "
                    "alone, give `TorchModel` the argument ",
                    Argument("batched", False),
                    ".",
                )

    def find_faults(self) -> Faults:
        """Tests the VJP against finite differences, and the JVP against the VJP."""
        try:
            self._gradients(self.x, self._cotangents(self.x)[:1])
        except Exception as error:
            fault = f"its backward pass fails with {type(error).__name__}: {error}"
            return Faults(vjp=fault, jvp=fault)
        if all(self._vjp_misses_a_change() for _ in range(_CONFIRMATIONS)):
            fault = (
                "autograd misses a part of how its output changes. Look for `detach`, `no_grad`, "
                "or `autograd.grad` without `create_graph=True`"
            )
            return Faults(vjp=fault, jvp=fault)
        for needs_plain_kernels in (False, True):
            self.autograd.needs_plain_kernels = needs_plain_kernels
            if self._jvp_is_transpose_of_vjp():
                return Faults()
        return Faults(jvp="its second backward pass is missing, or disagrees with the first")

    def _vjp_misses_a_change(self) -> bool:
        # The given input may lie exactly on a kink, as zeros do for a ReLU.
        x = self._nearby()
        try:
            values = self._values(x)
            cotangents = self._cotangents(x)
            gradients = self._gradients(x, cotangents)
            return any(
                self._differences_disagree(x, direction, values, cotangents, gradients)
                for direction in self._directions()
            )
        except Exception:  # The module need not accept the nearby inputs.
            return False

    def _differences_disagree(
        self,
        x: Batch,
        direction: Batch,
        values: list[np.ndarray],
        cotangents: list[Batch],
        gradients: list[Batch],
    ) -> bool:
        """Whether, for some output, the differences settle on another slope than the VJP's."""

        def rises(steps: np.ndarray) -> Float[np.ndarray, "steps outputs projections"]:
            changes = [_difference(self._values(_moved(x, direction, s)), values) for s in steps]
            weighted = [[_dot(w, change) for w in cotangents] for change in changes]
            return np.reshape(weighted, (len(steps), len(values), _PROJECTIONS))

        ahead, behind = rises(_STEPS), rises(-_STEPS)
        claims = np.reshape([_dot(gradient, direction) for gradient in gradients], ahead.shape[1:])
        for output, value in enumerate(values):
            remainder = Remainder(
                _STEPS,
                ahead=ahead[:, [output]],
                behind=behind[:, [output]],
                rounding=self.eps * float(np.linalg.norm(value)),
            )
            if remainder.matches(claims[[output]], tolerance=self.negligible) is False:
                return True
        return False

    def _jvp_is_transpose_of_vjp(self) -> bool:
        cotangents = self._cotangents(self.x)
        gradients = self._gradients(self.x, cotangents)
        for direction in self._directions():
            try:
                _, graph = self.autograd.record(self.x)
                tangent = self.autograd.jvp(self.x, direction, graph)
            except Exception:
                return False
            forward = np.reshape([_dot(w, tangent) for w in cotangents], (-1, _PROJECTIONS))
            reverse = np.reshape([_dot(g, direction) for g in gradients], forward.shape)
            # The terms of a product may cancel, and their rounding does not.
            terms = [np.linalg.norm(as_row(g) * as_row(direction)) for g in gradients]
            allowed = 4 * self.negligible * np.mean(np.reshape(terms, forward.shape), axis=1)
            if np.any(np.linalg.norm(forward - reverse, axis=1) > allowed):
                return False
        return True

    def _values(self, x: Batch) -> list[Float[np.ndarray, "batch ..."]]:
        return [np.array(leaf, np.float64) for leaf in jax.tree.leaves(self.autograd.forward(x))]

    def _gradients(self, x: Batch, cotangents: list[Batch]) -> list[Batch]:
        _, graph = self.autograd.record(x)
        return [self.autograd.vjp(x, w, graph) for w in cotangents]

    def _cotangents(self, x: Batch) -> list[Batch]:
        """Several for each output in turn, so that a large output cannot hide a small one."""
        leaves, structure = jax.tree.flatten(self.autograd.forward(x))
        return [
            structure.unflatten(_only(index, leaves, self.rng.normal(size=leaves[index].shape)))
            for index, _ in itertools.product(range(len(leaves)), range(_PROJECTIONS))
        ]

    def _directions(self) -> Iterator[Batch]:
        """A random direction for each input in turn."""
        scales, structure = jax.tree.flatten(self.scales)
        for index, scale in enumerate(scales):
            if scale.any():
                direction = scale * self.rng.uniform(-1, 1, scale.shape)
                yield structure.unflatten(_only(index, scales, direction))

    def _nearby(self) -> Batch:
        """An input that lies a little above the given one, so that what is positive stays so."""
        upwards = jax.tree.map(lambda s: s * self.rng.uniform(0.5, 1, s.shape), self.scales)
        return _moved(self.x, upwards, _NEARBY)


def _scale_of_entries(leaf: np.ndarray) -> np.ndarray:
    """A size for changes of each entry, which suits an offset as well as mixed units."""
    if integers.is_integer(leaf):
        return np.zeros(leaf.shape)
    sizes = np.abs(leaf, dtype=np.float64)
    if np.ptp(leaf) > 0:
        sizes = np.minimum(sizes, np.std(leaf, dtype=np.float64))
    return np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1.0)


def _only(index: int, leaves: list[np.ndarray], value: np.ndarray) -> list[np.ndarray]:
    return [value if i == index else np.zeros(leaf.shape) for i, leaf in enumerate(leaves)]


def _moved(x: Batch, direction: Batch, step: float) -> Batch:
    return jax.tree.map(lambda leaf, v: (leaf + step * v).astype(leaf.dtype), x, direction)


def _difference(first: Batch, second: Batch) -> Float[np.ndarray, " size"]:
    return as_row(first) - as_row(second)


def _dot(first: Batch, second: Batch) -> float:
    return float(as_row(first) @ as_row(second))
