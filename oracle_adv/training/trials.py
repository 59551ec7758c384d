"""What a run's functions return on trial inputs.

A function's name says little about what it computes, and what it closes over cannot be read. So a
checkpoint also holds some of its values, and a run that resumes must reproduce them. The trial
inputs and the names of the results are therefore part of the file format.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.batches import as_rows
from ..core.frameworks import inference
from ..core.norms import norm
from ..execution.tracing import TraceCache
from ..fitting.optimiser import trial_steps
from ..oracles.labels import Labelled
from .samples import Samples
from .settings import holds_function
from .source_trials import try_source
from .step import Trainer

TRIED = 3  # Samples on which the oracle and the model are tried.
_FACTORS = (0.99, 0.5, -3)  # Trial predictions are these multiples of a target.
_PROGRESS = (0.01, 0.3, 0.9)


def same_labels(saved: Labelled, fresh: Labelled, noise: float) -> bool:
    """Whether new solves of the first inputs match the saved ones, where both succeeded."""
    saved = trees.take(saved, slice(len(fresh.status)))
    both = saved.ok & fresh.ok
    old = as_rows(saved.labels)[both]
    new = as_rows(fresh.labels)[both]
    return bool(np.linalg.norm(new - old) <= max(1e-3, 10 * noise) * np.linalg.norm(old))


def behaviour(
    trainer: Trainer, model: Any, samples: Samples, clean: Labelled, *, own_optimiser: bool
) -> dict[str, list[float]]:
    """Tries out the model, the loss, the schedule, the optimiser and the source. Nothing is solved.

    Args:
        trainer: The run's settings.
        model: The model that the run starts from.
        samples: The clean inputs.
        clean: The pairs of the first of them.
        own_optimiser: Whether the optimiser is the user's. The default one is known by its rate.
    """
    first = int(np.argmax(clean.ok))
    if trainer.constraint is not None:
        constraint = trainer.constraint.for_samples(samples.inputs, first)
        trainer = trees.replace(trainer, constraint=constraint)
    x, radius, pair = trees.take((samples.inputs, samples.radii, clean), first)
    model_inputs = trees.take(clean.model_inputs, np.flatnonzero(clean.ok)[:TRIED])
    arrays, rest = eqx.partition((trainer, model, model_inputs, x, radius, pair), eqx.is_array)

    # One program runs all the trials. It is traced anew in each call, so that it sees what the
    # functions read now.
    def run_trials(arrays: PyTree) -> dict[str, Any]:
        trainer, model, model_inputs, x, radius, pair = eqx.combine(arrays, rest)
        weights, _ = trainer.partition(model)
        predictions = [_scaled(pair.labels, factor) for factor in _FACTORS]
        results = {
            "model's predictions": jax.vmap(lambda x: norm(inference(model)(x)))(model_inputs),
            "loss's values": [trainer.loss(prediction, pair.labels) for prediction in predictions],
        }
        if trainer.schedule is not None:
            results["schedule's values"] = [trainer.schedule(jnp.float32(p)) for p in _PROGRESS]
        if own_optimiser:
            results["optimiser's steps"] = trial_steps(trainer.optimiser, weights)
        if holds_function(trainer.source):
            results |= try_source(trainer.source, trainer.region(x, radius), pair)
        return results

    results = jax.device_get(TraceCache().call(run_trials, arrays))
    weights, _ = trainer.partition(model)
    results["trainable's weights"] = [weight.size for weight in jax.tree.leaves(weights)]
    return {name: np.asarray(values, float).ravel().tolist() for name, values in results.items()}


def _scaled(tree: PyTree[Array], factor: float) -> PyTree[Array]:
    return jax.tree.map(lambda leaf: leaf * factor, tree)
