"""The options that several commands share, and what each of them stands for."""

import ast
import csv
import dataclasses
import sys
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..core import trees
from ..core.arguments import check_count
from ..core.batches import batch_size
from ..core.precision import check_batch
from ..data.dataset import Dataset, load_dataset
from ..execution.devices import Devices
from ..oracles.protocol import AbstractOracle
from ..problems.burgers import burgers_problem
from ..problems.darcy import darcy_problem
from ..problems.kuramoto_sivashinsky import kuramoto_sivashinsky_problem
from ..problems.navier_stokes import navier_stokes_problem
from ..problems.problem import Problem, Size
from ..solvers.burgers import Burgers
from ..solvers.darcy import Darcy
from ..solvers.kuramoto_sivashinsky import KuramotoSivashinsky
from ..solvers.navier_stokes import NavierStokes
from .box import BoxFile
from .imports import import_object, is_import, oracle_from
from .messages import spelled_as

PROBLEMS = {
    "burgers": burgers_problem,
    "darcy": darcy_problem,
    "navier-stokes": navier_stokes_problem,
    "kuramoto-sivashinsky": kuramoto_sivashinsky_problem,
}
_SOLVERS = {
    "burgers": Burgers,
    "darcy": Darcy,
    "navier-stokes": NavierStokes,
    "kuramoto-sivashinsky": KuramotoSivashinsky,
}
_BOX_SAMPLES = 64  # How many inputs are drawn from --box by default.


class Keys(NamedTuple):
    """The random keys for training inputs, test inputs, the search and a new model."""

    train: PRNGKeyArray
    test: PRNGKeyArray
    search: PRNGKeyArray
    model: PRNGKeyArray


def keys_from(seed: int) -> Keys:
    """The keys that `run` uses, so that an audit never draws the inputs that trained a model."""
    if abs(seed) >= 2**63:
        raise ValueError(f"--seed {seed} is too large. It must fit in 64 bits.")
    keys = jax.random.split(jax.random.key(seed), 5)
    return Keys(train=keys[0], test=keys[1], search=keys[3], model=keys[4])


def check_count_option(option: str, value: int | None) -> None:
    """Raises unless an option was left out, or is a positive integer."""
    if value is not None:
        with spelled_as(count=option):
            check_count("count", value)


def devices_from(count: int | None) -> Devices:
    """So many devices, or all. A CPU is split into that many, if JAX has not started yet."""
    check_count_option("--devices", count)
    if count is not None:
        if jax.config.values["jax_num_cpu_devices"] != count:
            jax.config.update("jax_num_cpu_devices", count)
        if count > jax.device_count():
            raise ValueError(f"--devices is {count}, but JAX sees {jax.device_count()}.")
    devices = jax.devices()[:count]
    return devices if len(devices) > 1 else None


@dataclasses.dataclass
class Solver:
    """The oracle."""

    oracle: str | None = None
    """burgers, darcy, navier-stokes or kuramoto-sivashinsky for a benchmark's; a solver with
    settings, such as "burgers(num_points=128, viscosity=0.01)"; or module:name for an oracle or a
    JAX function. Only `train --clean` on stored outputs does without one."""
    size: Size = "reduced"
    """The size of a benchmark."""

    def benchmark(self, instead_of: str) -> Problem:
        """The benchmark, to supply what the user did not. Without one, the error asks for that."""
        if self.oracle is None:
            raise ValueError(f"This needs {instead_of}.")
        if self.oracle not in PROBLEMS:
            raise ValueError(f"With an oracle of your own this needs {instead_of}.")
        return PROBLEMS[self.oracle](self.size)

    def build(self) -> AbstractOracle:
        if self.oracle is None:
            raise ValueError("This needs --oracle: a benchmark's name, or module:name.")
        if self.oracle in PROBLEMS:
            return PROBLEMS[self.oracle](self.size).oracle
        name, _, rest = self.oracle.partition("(")
        if name in _SOLVERS:
            try:
                arguments, keywords = _literal_arguments(f"solver({rest}")
            except (SyntaxError, ValueError) as error:
                raise ValueError(
                    f"--oracle {self.oracle} must read like {name}(num_points=64)."
                ) from error
            return _SOLVERS[name](*arguments, **keywords)
        if not is_import(self.oracle):
            raise ValueError(
                f"--oracle must be {', '.join(PROBLEMS)} or module:name, not {self.oracle}."
            )
        return oracle_from(self.oracle)


def _literal_arguments(source: str) -> tuple[list[Any], dict[Any, Any]]:
    """The arguments and the keywords of a call that is written with literals. Nothing is run."""
    call = ast.parse(source, mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(f"{source} is not a call.")
    arguments = [ast.literal_eval(node) for node in call.args]
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return arguments, keywords


@dataclasses.dataclass
class Data:
    """The inputs."""

    inputs: str | None = None
    """A .npz, .npy, .mat, .pt, HDF5, NetCDF, Zarr, CSV or Excel file; a folder or a quoted
    pattern of such files; or module:name. A benchmark can draw its own."""
    box: Path | None = None
    """A TOML file with a range for each parameter. Attacks search this whole design space, and
    without --inputs the inputs are drawn from it."""
    samples: int | None = None
    """How many to read or draw."""
    input_key: list[str] | None = None
    """The name of the file's input array or column. Several names give a dictionary."""
    output_key: list[str] | None = None
    """The names of its outputs."""
    stride: int = 1
    """Keep every so many points."""
    frames: tuple[int, int] | None = None
    """Which frame of a trajectory is the input, and which the target."""
    every: int | None = None
    """Take a pair at every so many frames of each trajectory: 1 gives all successive states."""
    axes: list[str] | None = None
    """A letter for each axis, such as stxy: s is samples, t time and c channels. Or NAME=LETTERS
    for each array."""
    values: tuple[float, float] | None = None
    """What false and true stand for in boolean inputs."""
    drop_endpoint: bool | None = None
    """Whether the grid ends with a copy of its first point."""
    categories: list[str] | None = None
    """COLUMN=TEXT,TEXT,... for a column of text: what 0, 1 and so on stand for."""
    decimal: str | None = None
    """A table's decimal mark, if its numbers do not tell."""
    sheet: str | None = None
    """The name of a workbook's sheet."""
    encoding: str | None = None
    """The encoding of a CSV file, if it is not detected correctly."""
    ignore_outputs: bool = False
    """Use the file's inputs alone."""

    @property
    def output_name(self) -> str:
        """What to call an output that is one array."""
        names = _one_or_several(self.output_key)
        return names if isinstance(names, str) else "output"

    def load(
        self,
        solver: Solver,
        key: PRNGKeyArray,
        split: Literal["train", "test"],
        *,
        keep_failed: bool = False,
    ) -> Dataset:
        """Reads or imports the inputs, or draws as many as the benchmark has for this split.

        Runs that a file marks as failed are left out, unless `keep_failed` is true.
        """
        check_count_option("--samples", self.samples)
        if self.inputs is not None and not is_import(self.inputs):
            dataset = self._read(self.inputs)
            return dataset if keep_failed else _without_failed_runs(dataset)
        if self != Data(inputs=self.inputs, box=self.box, samples=self.samples):
            raise ValueError("Of the options for the inputs, only --samples works without a file.")
        if self.inputs is None and self.box is not None:
            xs = BoxFile.read(self.box).by_name().sample(key, self.samples or _BOX_SAMPLES)
        elif self.inputs is None:
            problem = solver.benchmark(instead_of="--inputs or --box")
            default_count = problem.num_train if split == "train" else problem.num_test
            xs = problem.sample(key, self.samples or default_count)
        else:
            xs = import_object(self.inputs)
            xs = np.asarray(xs) if isinstance(xs, list) else xs
            if not all(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(xs) or [None]):
                raise TypeError(
                    f"--inputs must be arrays with the samples first, but {self.inputs} is of type "
                    f"{type(xs).__name__}. If it makes them, name its result instead."
                )
            xs = trees.take(xs, slice(self.samples))
        return Dataset(inputs=xs, outputs=None, attributes={}, categories=self._given_categories())

    def _given_categories(self) -> dict[str, tuple[str, ...]]:
        """The texts of each column, from --categories and from the file of --box."""
        texts = {} if self.box is None else BoxFile.read(self.box).categories
        for name, words in _by_name(
            self.categories or [], "--categories", "COLUMN=TEXT,TEXT"
        ).items():
            if name in texts:
                raise ValueError(f"--box already lists the --categories of {name!r}.")
            texts[name] = tuple(next(csv.reader([words])))
        return texts

    def _axes(self) -> str | dict[str, str] | None:
        if self.axes and len(self.axes) == 1 and "=" not in self.axes[0]:
            return self.axes[0]
        return _by_name(self.axes or [], "--axes", "NAME=LETTERS") or None

    def _read(self, path: str) -> Dataset:
        given_categories = self._given_categories()
        with spelled_as(
            inputs="--input-key",
            outputs="--output-key",
            samples="--samples",
            stride="--stride",
            frames="--frames",
            every="--every",
            axes="--axes",
            values="--values",
            drop_endpoint="--drop-endpoint",
            categories="--categories",
            decimal="--decimal",
            sheet="--sheet",
        ):
            dataset = load_dataset(
                path,
                inputs=_one_or_several(self.input_key),
                outputs=_one_or_several(self.output_key),
                samples=self.samples,
                stride=self.stride,
                frames=self.frames,
                every=self.every,
                axes=self._axes(),
                values=self.values,
                drop_endpoint=self.drop_endpoint,
                categories=given_categories,
                decimal=self.decimal,
                sheet=self.sheet,
                encoding=self.encoding,
            )
        check_batch(dataset.inputs, "--inputs")
        for name, texts in dataset.categories.items():
            if name not in given_categories:
                codes = ", ".join(f"{text!r} is {code}" for code, text in enumerate(texts))
                print(f"In {name!r}, {codes}. --categories sets other codes.", file=sys.stderr)
        return dataclasses.replace(dataset, outputs=None) if self.ignore_outputs else dataset


def _without_failed_runs(dataset: Dataset) -> Dataset:
    """An entry that is NaN in all runs is no sign of a failure. It may lie outside a mask."""
    if dataset.outputs is None:
        return dataset
    failed = np.zeros(batch_size(dataset.outputs, "outputs"), bool)
    for leaf in jax.tree.leaves(dataset.outputs):
        is_missing = ~np.isfinite(leaf).reshape(len(leaf), -1)
        failed |= np.any(is_missing & ~is_missing.all(axis=0), axis=1)
    if not failed.any():
        return dataset
    if failed.all():
        raise ValueError("Every run of --inputs lacks some of its outputs.")
    print(
        f"Left out {failed.sum()} of {len(failed)} runs, whose outputs are blank or NaN. The first "
        f"is sample {failed.argmax()}.",
        file=sys.stderr,
    )
    inputs, outputs = trees.take((dataset.inputs, dataset.outputs), ~failed)
    return dataclasses.replace(dataset, inputs=inputs, outputs=outputs)


def _one_or_several(names: list[str] | None) -> str | list[str] | None:
    return names[0] if names and len(names) == 1 else names


def _by_name(words: list[str], option: str, form: str) -> dict[str, str]:
    """The values of an option whose words read NAME=VALUE."""
    if not all("=" in word for word in words):
        raise ValueError(f"Each word of {option} must read {form}.")
    return dict(word.split("=", 1) for word in words)
