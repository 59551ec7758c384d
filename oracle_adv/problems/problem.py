"""A benchmark problem as one bundle."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Key, PRNGKeyArray

from ..constraints.protocol import AbstractConstraint
from ..core.arguments import check_count
from ..core.keys import sample_keys
from ..execution.tracing import call_compiled
from ..oracles.labels import Labelled, describe_failures, label
from ..oracles.protocol import AbstractOracle
from ..training.history import TrainResult
from ..training.loop import train

Size = Literal["reduced", "paper"]
Sampler = Callable[[PRNGKeyArray], Float[Array, " *shape"]]
Sets = Mapping[str, Sampler]


@dataclasses.dataclass(frozen=True)
class Problem:
    """A benchmark: a solver, its inputs, a model, and how to train and attack that model.

    [`run_experiment`][oracle_adv.run_experiment] runs one. To change any part of a problem, use
    `dataclasses.replace`.

    Example:
        ```python
        import dataclasses

        problem = dataclasses.replace(oa.burgers_problem(), num_train=64)
        print(problem.name, problem.num_train)  # -> burgers 64
        ```

    Attributes:
        name: A short name, for titles and results.
        oracle: The solver.
        sampler: A function from a random key to one training input.
        shifted: Samplers of inputs unlike the training ones, by name. They are the `validation`
            suite, the one to tune on.
        make_model: A function from a random key and the training pairs to an untrained,
            normalised model.
        constraint: How far inputs may move, in hardening and in the attacks that judge it. In the
            built-in problems its radius is twice the one that the paper trains with, since the
            default source draws each radius between zero and this one.
        num_train: The number of training inputs.
        num_test: The number of held-out inputs, and of inputs in each shifted set.
        num_attacked: How many of the held-out inputs are attacked.
        base_epochs: The number of epochs of clean training.
        hardening_epochs: The number of epochs of adversarial training.
        batch_size: The number of pairs in each update. The default is 16.
        learning_rate: The peak learning rate of clean training. The default is 3e-3.
        suites: Groups of shifted sets to evaluate on, as `{suite: {set: sampler}}`. By default
            there are none.
        horizon: For a model that is applied to its own output, the steps of the rollouts that it
            is hardened and audited for. By default nothing is rolled out.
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
    horizon: int | None = None

    def sample(
        self, key: PRNGKeyArray, count: int, shifted: str | None = None
    ) -> Float[Array, "count *shape"]:
        """Draws a batch of inputs.

        Args:
            key: A random key.
            count: The number of inputs.
            shifted: The name of a set in `self.shifted` to draw from. By default the inputs are
                like the training ones.
        """
        check_count("count", count)
        if shifted is not None and shifted not in self.shifted:
            raise ValueError(f"`shifted` must be one of {list(self.shifted)}, not {shifted!r}.")
        sampler = self.sampler if shifted is None else self.shifted[shifted]
        return call_compiled(_draw, sampler, sample_keys(key, count))

    def suite(self, name: str, count: int = 32) -> dict[str, Float[Array, "count *shape"]]:
        """The inputs of each set in a suite, by the set's title. Every call gives the same ones.

        Args:
            name: `"validation"`, or a name in `self.suites`.
            count: The number of inputs in each set. The default is 32. A larger count begins with
                the inputs of a smaller one.
        """
        check_count("count", count)
        suites = {"validation": self.shifted, **self.suites}
        if name not in suites:
            raise ValueError(f"The suite must be one of {list(suites)}, not {name!r}.")
        return {
            title: call_compiled(_draw, sampler, _keys_from_seed(_seed(name, title), count))
            for title, sampler in suites[name].items()
        }

    def train_base(self, xs: Array, *, key: PRNGKeyArray, **options: Any) -> TrainResult:
        """Solves the inputs and trains a new model on them as the paper does: AdamW, cosine decay.

        Args:
            xs: The training inputs.
            key: A random key, for the initial weights and the order of the samples.
            **options: More keywords of [`train`][oracle_adv.train], such as `directory`.
        """
        data = label(self.oracle, xs)
        if not data.ok.all():
            raise RuntimeError(
                f"Making the data: {describe_failures(self.oracle, xs, data.status)}"
            )
        updates = self.base_epochs * math.ceil(len(xs) / self.batch_size)
        rate = optax.warmup_cosine_decay_schedule(
            init_value=0,
            peak_value=self.learning_rate,
            warmup_steps=min(updates // 20, 100),
            decay_steps=updates,
        )
        # Callers draw their data with the first few keys that this one splits into.
        *_, model_key, order_key = jax.random.split(key, 9)
        return train(
            self.make_model(model_key, data),
            oracle=None,
            xs=data.model_inputs,
            outputs=data.labels,
            key=order_key,
            epochs=self.base_epochs,
            batch_size=self.batch_size,
            optimiser=optax.adamw(rate, weight_decay=1e-4),
            **options,
        )


def _seed(suite: str, title: str) -> np.ndarray:
    """A set's seed depends on its title alone, so that adding a set changes none of the others."""
    return np.asarray(zlib.crc32(f"{suite}/{title}".encode()) >> 1, np.int32)


@eqx.filter_jit
def _keys_from_seed(seed: np.ndarray, count: int) -> Key[Array, " count"]:
    return sample_keys(jax.random.key(seed), count)


def _draw(sampler: Sampler, keys: Key[Array, " count"]) -> Float[Array, "count *shape"]:
    """Samplers that are `Partial`s of one function, with arrays as parameters, compile once."""
    return jax.vmap(sampler)(keys)


def is_paper_size(size: Size) -> bool:
    """Whether `size` asks for the paper's size. It raises for an unknown one."""
    if size not in ("reduced", "paper"):
        raise ValueError(f"`size` must be 'reduced' or 'paper', but is {size!r}.")
    return size == "paper"
