"""A benchmark problem as one bundle."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ..constraints.protocol import AbstractConstraint
from ..core.arguments import check_count
from ..core.keys import sample_keys
from ..oracles.labels import Labelled, describe_failures, label
from ..oracles.protocol import AbstractOracle
from ..training.history import TrainResult
from ..training.loop import train

Size = Literal["reduced", "paper"]
Sampler = Callable[[PRNGKeyArray], Float[Array, " *shape"]]
Sets = Mapping[str, Sampler]


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything that an experiment needs. Change any part with `dataclasses.replace`.

    Attributes:
        name: A short name.
        oracle: The solver.
        sampler: From a key to one training input.
        shifted: Samplers of inputs unlike the training ones, by name. They are the `validation`
            suite, the one to tune on.
        make_model: From a key and the training pairs to an untrained, normalised model.
        constraint: The budget of hardening and of the attacks that judge it. It is twice the
            paper's training budget, since the default source draws budgets from zero up to it.
        num_train: Training inputs.
        num_test: Held-out inputs, and inputs in each shifted set.
        num_attacked: Held-out inputs that are attacked.
        base_epochs: Of clean training.
        hardening_epochs: Of adversarial training.
        batch_size: Pairs in each update.
        learning_rate: The peak rate of clean training.
        suites: Groups of shifted sets to evaluate on, by name.
    """

    name: str
    oracle: AbstractOracle
    sampler: Sampler
    shifted: Sets
    make_model: Callable[[PRNGKeyArray, Labelled], Callable]
    constraint: AbstractConstraint
    num_train: int
    num_test: int
    num_attacked: int
    base_epochs: int
    hardening_epochs: int
    batch_size: int = 16
    learning_rate: float = 3e-3
    suites: Mapping[str, Sets] = dataclasses.field(default_factory=dict)

    def sample(
        self, key: PRNGKeyArray, count: int, shifted: str | None = None
    ) -> Float[Array, "count *shape"]:
        """Draws a batch of training inputs, or of the named shifted set."""
        check_count("count", count)
        if shifted is not None and shifted not in self.shifted:
            raise ValueError(f"`shifted` must be one of {list(self.shifted)}, not {shifted!r}.")
        sampler = self.sampler if shifted is None else self.shifted[shifted]
        return _draw(sampler, sample_keys(key, count))

    def suite(self, name: str, count: int = 32) -> dict[str, Float[Array, "count *shape"]]:
        """The inputs of each set in a suite. They take no key: every call gives the same ones."""
        check_count("count", count)
        suites = {"validation": self.shifted, **self.suites}
        if name not in suites:
            raise ValueError(f"The suite must be one of {list(suites)}, not {name!r}.")
        key = lambda title: jax.random.key(zlib.crc32(f"{name}/{title}".encode()) >> 1)
        return {
            title: _draw(sampler, sample_keys(key(title), count))
            for title, sampler in suites[name].items()
        }

    def train_base(self, xs: Array, *, key: PRNGKeyArray, **options: Any) -> TrainResult:
        """Solves the inputs and trains a new model on them as the paper does: AdamW, cosine decay.

        Args:
            xs: The training inputs.
            key: For the weights and the order of the samples.
            **options: More keywords of [`train`][oracle_adv.train], such as `directory`.
        """
        data = label(self.oracle, xs)
        if not data.ok.all():
            raise RuntimeError(
                f"Making the data: {describe_failures(self.oracle, xs, data.status)}"
            )
        updates = self.base_epochs * math.ceil(len(xs) / self.batch_size)
        warm_up = min(updates // 20, 100)
        rate = optax.warmup_cosine_decay_schedule(0, self.learning_rate, warm_up, updates)
        *_, model_key, order_key = jax.random.split(key, 9)
        return train(
            *(self.make_model(model_key, data), None, data.model_inputs),
            outputs=data.labels,
            key=order_key,
            epochs=self.base_epochs,
            batch_size=self.batch_size,
            optimiser=optax.adamw(rate, weight_decay=1e-4),
            **options,
        )


@eqx.filter_jit
def _draw(sampler: Sampler, keys: PRNGKeyArray) -> Array:
    return jax.vmap(sampler)(keys)


def is_paper_size(size: Size) -> bool:
    """Reads a problem's size."""
    if size not in ("reduced", "paper"):
        raise ValueError(f"`size` must be 'reduced' or 'paper', but is {size!r}.")
    return size == "paper"
