"""What differs between Equinox, Flax NNX and PyTorch models. It imports neither of the last two."""

import sys
from typing import Any

import equinox as eqx
import jax

from .trees import Frozen


def _nnx(name: str) -> Any:
    """A class of Flax NNX for `isinstance`, which matches nothing unless the user has loaded it."""
    return getattr(sys.modules.get("flax.nnx"), name, ())


def inference[T](model: T) -> T:
    """A copy with dropout off and batch norms on their running statistics."""

    def is_module(node: Any) -> bool:
        return isinstance(node, _nnx("Module"))

    def evaluating(node: Any) -> Any:
        if is_module(node):
            node = jax.tree.map(lambda leaf: leaf, node)
            node.eval()
        return node

    model = eqx.nn.inference_mode(model)
    return jax.tree.map(evaluating, model, is_leaf=is_module) if _nnx("Module") else model


def is_frozen(node: Any) -> bool:
    """Whether training leaves this part of a model alone, as it does Flax's batch statistics."""
    is_state = isinstance(node, _nnx("Variable")) and not isinstance(node, _nnx("Param"))
    return is_state or isinstance(node, Frozen)


def is_flax(node: Any) -> bool:
    """Whether this is a module or a variable of Flax NNX."""
    return isinstance(node, (_nnx("Module"), _nnx("Variable")))


def flax_attributes(node: Any) -> dict[str, Any] | None:
    """The public attributes of a Flax NNX module, or `None` for anything else."""
    if not isinstance(node, _nnx("Module")):
        return None
    return {name: value for name, value in vars(node).items() if not name.startswith("_")}


def is_torch(model: Any) -> bool:
    """Whether this is a PyTorch module."""
    return isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ()))


def check_model(model: Any) -> None:
    """Raises unless JAX can call this on one sample."""
    if is_torch(model):
        raise TypeError("`model` is a PyTorch module. Wrap it: `TorchModel(module)`.")
    if not callable(model):
        raise TypeError(
            f"`model` must be callable, but is a {type(model).__name__}. For a scikit-learn "
            "estimator, use `ExternalModel(estimator.predict, batched=True)`."
        )
