"""The stages of an audit, within its allowance."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ..attacks.driver import attack
from ..attacks.result import AttackResult
from ..attacks.verify import verify
from ..checking.dataset import DatasetCheck, check_dataset
from ..checking.oracle import OracleCheck, check_oracle
from ..constraints.protocol import AbstractConstraint, sample_radii
from ..core import trees
from ..core.batches import batch_size
from ..core.keys import sample_keys
from ..execution.chunks import default_chunk_size
from ..execution.cores import count_workers
from ..execution.devices import count
from ..metrics.differences import TRIALS
from ..metrics.generalisation import generalisation_error
from ..metrics.local import jacobian_error
from ..metrics.operator_norm import spectral_norm
from ..metrics.suites import suite_error
from ..metrics.svd import Lanczos
from ..metrics.sweep import BudgetSweep, never_falling
from ..oracles.error_operator import ErrorOperator
from ..oracles.function import FunctionOracle
from ..oracles.labels import Labelled, describe_failures, label
from ..oracles.protocol import AbstractOracle
from ..report.findings import Relative
from ..training.history import TrainResult
from .limits import Allowance

_SMALLER = (1 / 2, 1 / 4, 1 / 8)  # The sweep's other budgets, as shares of the constraint's.
_LANCZOS = Lanczos(tolerance=0.02, max_steps=16)
_DIRECTIONS = 24  # That the local metrics probe where there is no VJP.
_VERIFIED = 4
_FEWEST = 4  # Samples, below which a tight budget shortens the search instead.


class Stages:
    """Each method is one stage, and adds what it finds to `found`."""

    def __init__(
        self,
        models: dict[str, Any],
        oracle: AbstractOracle,
        xs: PyTree,
        constraint: AbstractConstraint,
        key: PRNGKeyArray,
        steps: int | None,
        shared: dict[str, Any],
        allowance: Allowance,
    ):
        trained = {name: m for name, m in models.items() if isinstance(m, TrainResult)}
        self.models = models | {name: result.model for name, result in trained.items()}
        self.found: dict[str, dict[str, Any]] = {
            name: {"training": trained[name].history if name in trained else None}
            for name in models
        }
        self.errors = [ErrorOperator(model, oracle) for model in self.models.values()]
        self.oracle, self.constraint, self.steps = oracle, constraint, steps
        self.xs, self.size, self.shared = jax.device_get(xs), batch_size(xs, "xs"), shared
        self.radii = np.asarray(sample_radii(constraint, xs))
        self.keys, self.allowance = sample_keys(key, self.size), allowance

    def _label(self, xs: PyTree, stage: str, chunk_size: int | None = None) -> Labelled:
        pairs = label(self.oracle, xs, chunk_size=chunk_size, devices=self.shared["devices"])
        self.allowance.spend(len(pairs.status), stage)
        return jax.device_get(pairs)

    def measure_clean(self) -> None:
        """Also learns the solver's pace, from the second of two batches."""
        allowance, stage = self.allowance, "the clean error"
        order = _spread(self.size)
        self.chunk = max(default_chunk_size(self.xs, self.errors), self.oracle.prepare(self.xs))
        self.chunk = min(self.chunk, 16) if jax.default_backend() == "cpu" else self.chunk
        first = int(np.clip(allowance.left() // 20, 1, 2) if math.isfinite(allowance.left()) else 2)
        parts, done = [], 0
        for stop in (first, 2 * first, None):
            rows = order[done : stop or done + int(min(allowance.left() / 3, self.size))]
            if len(rows):
                start = allowance.seconds
                parts.append(self._label(trees.take(self.xs, rows), stage, self.chunk))
                if done:  # A gradient and the model cost a few plain solves.
                    allowance.pace = 4 * (allowance.seconds - start) / len(rows)
                done += len(rows)
        self.solved, pairs = order[:done], trees.concatenate(parts)
        if not pairs.ok.any():
            inputs = trees.take(self.xs, self.solved)
            failures = describe_failures(self.oracle, inputs, pairs.status)
            raise RuntimeError(f"The oracle solves none of the inputs: {failures}")
        self.candidates = self.solved[pairs.ok]
        pairs = trees.take(pairs, np.argsort(self.solved))
        for name, model in self.models.items():
            self.found[name]["clean"] = generalisation_error(
                model, self.oracle, pairs, **self.shared
            )
        # Each model's worst clean input is always attacked.
        worst = []
        for found in self.found.values():
            errors = Relative(found["clean"].target_norm)(
                found["clean"].norm, found["clean"].target_norm
            )
            worst.append(
                np.sort(self.solved)[
                    np.argmax(np.where(pairs.ok, np.nan_to_num(errors, nan=np.inf), -1))
                ]
            )
        self.candidates = np.array(list(dict.fromkeys([*worst, *self.candidates])))
        if done < self.size:
            allowance.skipped.append(f"the clean error of {self.size - done} of {self.size} inputs")

    def check_outputs(self, outputs: PyTree) -> DatasetCheck:
        samples = int(np.clip(min(self.allowance.left() / 10, 8), 1, 8))
        result = check_dataset(self.oracle, self.xs, outputs, samples=samples)
        self.allowance.spend(len(result.indices), "the stored outputs")
        if not result.ok:
            raise ValueError(f"{result} Leave out `outputs` to audit against the oracle alone.")
        return result

    def check_oracle(self) -> OracleCheck | None:
        x = trees.take(self.xs, self.candidates[0])
        if not self.allowance.admits("the check of the oracle", 2 * 90 * len(jax.tree.leaves(x))):
            return None
        result = check_oracle(self.oracle, x, key=self.keys[0], tolerance=0.05, quiet=True)
        self.allowance.spend(result.num_solves, "the check of the oracle")
        if not result.ok:
            failure = result.failures[0]
            raise ValueError(
                f"The oracle fails the {failure.name} test, so an audit would mislead. "
                f"{failure.detail} To audit all the same, turn `check` off."
            )
        return result

    def _attack(self, model: Callable, rows: np.ndarray, share: float, stage: str) -> AttackResult:
        radii = share * self.radii[rows]
        constraint = self.constraint.with_radius(
            np.floor(radii) if self.constraint.discrete else radii
        )
        result = attack(
            *(model, self.oracle, trees.take(self.xs, rows), constraint),
            key=self.keys[rows],
            history=True,
            chunk_size=self.chunk,
            **self.search,
            **self.shared,
        )
        self.allowance.spend(np.sum(result.num_solves), stage)
        return jax.device_get(result)

    def attack_in_full(self, samples: int, suites: Mapping) -> None:
        """Chooses the samples and the length of a search, and attacks at the whole budget."""
        allowance, models = self.allowance, len(self.models)
        self.oracle.prepare(self.xs)
        exact = all(error.has_vjp for error in self.errors)
        self.cost = (self.steps or 50) + 2 if exact else 25 * (self.steps or 20) + 2
        self.local_costs = (
            (1, 1 + 2 * (TRIALS + 16)) if exact else (1 + 2 * (TRIALS + _DIRECTIONS),) * 2
        )
        everything = models * ((1 + len(_SMALLER)) * self.cost + sum(self.local_costs))
        room, most = (
            max(allowance.left() - _VERIFIED * models, 0),
            min(samples, len(self.candidates)),
        )
        size = int(np.clip(min(room / everything, most), min(_FEWEST, most), most))
        self.search: dict[str, Any] = {"steps": self.steps}
        if size * models * self.cost > room:
            shortest = 6 if exact else 20
            size = int(np.clip(room // (models * shortest), 1, size))
            self.cost = max(int(room // (size * models)), shortest)
            if size * models * self.cost > allowance.max_solves - allowance.solves:
                needed = allowance.solves + models * self.cost
                raise ValueError(
                    f"`max_solves={allowance.max_solves}` is too few: it takes {needed}."
                )
            self.search = {"steps": self.steps or (50 if exact else None), "max_solves": self.cost}
            allowance.skipped.append(
                f"the full search: each attack had {self.cost} solves a sample"
            )
        shifted = sum(batch_size(xs, "suites") for sets in suites.values() for xs in sets.values())
        allowance.planned = min(
            allowance.solves + size * everything + shifted, allowance.max_solves
        )
        self.chunk = min(self.chunk, size)

        # The clock is read between pieces, and cores may have to take their chunks in turn.
        by_devices = allowance.mesh or math.isfinite(allowance.max_seconds)
        width = self.chunk * (count(allowance.mesh) if by_devices else count_workers())
        rows = self.candidates[:size]
        self.pieces, parts, times = [], {name: [] for name in self.models}, []
        for piece in np.split(rows, range(width, size, width)):
            if (
                times
                and allowance.seconds + times[-1] * (1 if len(times) > 1 else 0.5)
                > allowance.max_seconds
            ):
                break
            start = allowance.seconds
            for name, model in self.models.items():
                parts[name].append(self._attack(model, piece, 1, "the attack"))
            self.pieces.append(piece)
            times.append(allowance.seconds - start)
        if len(times) > 1:
            allowance.pace = times[1] / (models * len(self.pieces[1]) * self.cost)
        solving = allowance.pace * models * len(self.pieces[0]) * self.cost
        allowance.compilation = max(times[0] - solving, 0)
        self.attacked = np.sort(np.concatenate(self.pieces))
        if len(self.attacked) < most:
            allowance.skipped.append(f"the attack on {most - len(self.attacked)} of {most} inputs")
        self.results = {name: {1.0: self._join(results)} for name, results in parts.items()}

    def _join(self, parts: list[AttackResult]) -> AttackResult:
        return trees.take(trees.concatenate(parts), np.argsort(np.concatenate(self.pieces)))

    def verify(self, reference: AbstractOracle | None) -> None:
        reference, stage = reference or self.oracle.refined(), "the check of the worst cases"
        worst = min(_VERIFIED, len(self.attacked))
        if reference is not None and self.allowance.admits(stage, worst * len(self.models)):
            options = {"reference": reference, "output_scale": self.shared["output_scale"]}
            for name, results in self.results.items():
                rows = Relative(self.found[name]["clean"].target_norm).worst_first(results[1])[
                    :worst
                ]
                check = verify(self.oracle, trees.take(results[1], rows), worst=worst, **options)
                self.found[name]["verification"] = trees.replace(
                    check, indices=rows[np.asarray(check.indices)]
                )
                self.allowance.spend(worst, stage)

    def sweep(self) -> None:
        radius, solves = (
            float(np.mean(self.radii)),
            len(self.models) * len(self.attacked) * self.cost,
        )
        scaled = lambda share: (
            math.floor(share * radius) if self.constraint.discrete else share * radius
        )
        for share in _SMALLER:
            stage = f"the attack at {share:.1%} of the budget".replace(".0", "")
            if scaled(share) and self.allowance.admits(stage, solves, compiling=False):
                for name, model in self.models.items():
                    parts = [self._attack(model, piece, share, stage) for piece in self.pieces]
                    self.results[name][share] = self._join(parts)
        for name, by_share in self.results.items():
            shares = sorted(by_share)
            results = jax.device_get(never_falling([by_share[share] for share in shares]))
            self.found[name]["sweep"] = BudgetSweep(tuple(map(scaled, shares)), tuple(results))

    def measure_locally(self) -> None:
        """The metrics see what the constraint lets move, in its own proportions."""
        xs = trees.take(self.xs, self.attacked)
        first = jax.device_put(trees.take(xs, 0))
        unit = np.abs(self.constraint.unit(first))
        scale = jax.device_get(trees.unflatten(jax.numpy.asarray(unit / unit.max()), first))
        options = {
            "input_scale": scale,
            "directions": _DIRECTIONS,
            "chunk_size": self.chunk,
        } | self.shared

        def top(model: Callable) -> Any:
            run = lambda model: spectral_norm(
                model, self.oracle, xs, key=self.keys[self.attacked], method=_LANCZOS, **options
            )
            try:
                return run(model)
            except TypeError:  # A model with a `custom_vjp` has no forward mode.
                return run(FunctionOracle(model, jvp=False))

        stages = {
            "jacobian_error": (
                "the Jacobian-error norm",
                lambda m: jacobian_error(m, self.oracle, xs, **options),
            ),
            "spectral_norm": ("the spectral norm", top),
        }
        for (field, (stage, measure)), cost in zip(stages.items(), self.local_costs, strict=True):
            if self.allowance.admits(stage, cost * len(self.attacked) * len(self.models)):
                for (name, model), error in zip(self.models.items(), self.errors, strict=True):
                    self.found[name][field] = result = jax.device_get(measure(model))
                    solves = np.full(len(self.attacked), cost)
                    if field == "spectral_norm":  # Products with J^T need no solve.
                        forward = result.num_products // (2 if error.has_vjp else 1)
                        solves = 1 + (
                            2 * (forward + TRIALS)
                            if result.gradient == "finite difference"
                            else forward
                        )
                    self.allowance.spend(solves.sum(), stage)

    def measure_shifted(self, suites: Mapping[str, Mapping[str, PyTree]]) -> None:
        for suite, sets in suites.items():
            stage = f"the suite {suite}"
            if self.allowance.admits(stage, sum(batch_size(xs, "suites") for xs in sets.values())):
                solved = {name: self._label(xs, stage, self.chunk) for name, xs in sets.items()}
                for name, model in self.models.items():
                    errors = suite_error(model, self.oracle, solved, **self.shared)
                    self.found[name].setdefault("suites", {})[suite] = errors


def _spread(size: int) -> np.ndarray:
    """All indices, in an order whose every beginning is spread over the whole range."""
    return np.argsort(np.arange(size) * (math.sqrt(5) - 1) / 2 % 1, stable=True)
