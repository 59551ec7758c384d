"""From the command line's words to oracles, models, inputs and constraints."""

import ast
import dataclasses
import functools
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from ..constraints.ball import LpBall
from ..constraints.flips import Flips
from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.arguments import check_count
from ..core.frameworks import is_torch
from ..data.dataset import Dataset, load_dataset
from ..execution.devices import Devices
from ..external.torch_model import TorchModel
from ..models.saving import load_model
from ..oracles.function import FunctionOracle
from ..oracles.protocol import AbstractOracle
from ..problems.burgers import burgers_problem
from ..problems.darcy import darcy_problem
from ..problems.navier_stokes import navier_stokes_problem
from ..problems.problem import Problem, Size
from ..solvers.burgers import Burgers
from ..solvers.darcy import Darcy
from ..solvers.navier_stokes import NavierStokes

PROBLEMS = {
    "burgers": burgers_problem,
    "darcy": darcy_problem,
    "navier-stokes": navier_stokes_problem,
}
_SOLVERS = {"burgers": Burgers, "darcy": Darcy, "navier-stokes": NavierStokes}

# The library's messages name keywords. These are the options that stand for them.
_FLAGS = {
    r"`inputs=` and `outputs=`": "--input-key and --output-key",
    r"`inputs=(?:'(.*?)')?`": r"--input-key \1",
    r"`outputs='(.*?)'`": r"--output-key \1",
    r"`values=\(low, high\)`, such as `\(3, 12\)`": "--values LOW HIGH, such as --values 3 12",
    r"`(axes|stride|samples|frames)(?:=(.*?))?`": r"--\1 \2",
    r"`drop_endpoint=True`": "--drop-endpoint True",
    r"`max_(solves|seconds)(?:=(.*?))?`": r"--max-\1 \2",
    r"Leave out `outputs`": "Pass --ignore-outputs",
    r"as `load_model\(path, like=...\)`": "as --like module:name",
    r"`add_channel=True`": "--add-channel",
    r"turn `check` off": "pass --skip-check",
    r"ask to overwrite it": "pass --overwrite",
    r"another `directory`": "--overwrite",
}


def as_flags(error: Exception) -> str:
    """An error's message on one line, in the command line's terms."""
    if isinstance(error, jax.errors.JAXTypeError):
        return (
            f"A model or an oracle is not written in JAX ({str(error).splitlines()[0]}). Wrap a "
            "NumPy function in `oracle_adv.ExternalOracle`."
        )
    message = str(error)
    if not isinstance(error, OSError | ValueError | TypeError | RuntimeError | ImportError):
        *_, last = traceback.extract_tb(error.__traceback__)
        message = f"{type(error).__name__} in {last.filename}, line {last.lineno}: {message}"
    for keyword, flag in _FLAGS.items():
        message = re.sub(keyword, flag, message)
    return re.sub(r" ([,.])(?= |$)", r"\1", " ".join(message.split()))


def _is_import(spec: str) -> bool:
    return not os.path.exists(spec) and re.fullmatch(r".+:[\w.]+", spec) is not None


def _module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


@functools.cache
def _module_at(path: Path) -> ModuleType:
    """It goes by its whole path, since two versions of a model may share a file name."""
    spec: Any = importlib.util.spec_from_file_location(str(path), path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    loaded = {*sys.modules}
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    for name in {*sys.modules} - loaded:  # The files beside it may share their names too.
        if Path(getattr(sys.modules[name], "__file__", None) or "").parent == path.parent:
            del sys.modules[name]
    return module


def _imported(spec: str) -> Any:
    """The object that `module:name` or `path/to/module.py:name` names."""
    module, _, name = spec.rpartition(":")
    try:
        found = _module_at(Path(module).resolve()) if module.endswith(".py") else _module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception as error:
        raise ImportError(f"Loading {spec} failed with {type(error).__name__}: {error}") from error
    return found


def model_from(spec: str, like: str | None, add_channel: bool = False) -> Callable:
    """A saved file, or `module:name`."""
    if not _is_import(spec):
        if not os.path.isfile(spec):
            raise FileNotFoundError(f"There is no model file {spec}. Give a file, or module:name.")
        return load_model(spec, like=like and _imported(like))
    model = _imported(spec)
    return TorchModel(model, add_channel=add_channel) if is_torch(model) else model


def oracle_from(spec: str) -> AbstractOracle:
    """`module:name` for an oracle or a JAX function."""
    oracle = _imported(spec)
    return oracle if isinstance(oracle, AbstractOracle) else FunctionOracle(oracle)


def name_of(spec: str) -> str:
    """What a model is called unless the user says."""
    return spec.rpartition(":")[2] if _is_import(spec) else Path(spec).stem


def devices_from(count: int | None) -> Devices:
    """So many devices, or all. A CPU is split into that many, if JAX has not started yet."""
    if count is not None:
        check_count("--devices", count)
        if jax.config.jax_num_cpu_devices != count:  # pyright: ignore
            jax.config.update("jax_num_cpu_devices", count)
        if count > jax.device_count():
            raise ValueError(f"--devices is {count}, but JAX sees {jax.device_count()}.")
    devices = jax.devices()[:count]
    return devices if len(devices) > 1 else None


@dataclasses.dataclass
class Solver:
    """The oracle."""

    oracle: str
    """burgers, darcy or navier-stokes for a benchmark's; a solver with settings, such as
    "burgers(num_points=128, viscosity=0.01)"; or module:name for an oracle or a JAX function."""
    size: Size = "reduced"
    """Of a benchmark."""

    def problem(self, missing: str) -> Problem:
        """The benchmark, which stands in for an option that is missing."""
        if self.oracle not in PROBLEMS:
            raise ValueError(f"With an oracle of your own this needs {missing}.")
        return PROBLEMS[self.oracle](self.size)

    def build(self) -> AbstractOracle:
        if self.oracle in PROBLEMS:
            return self.problem("").oracle
        name, _, settings = self.oracle.partition("(")
        if name in _SOLVERS:
            try:
                call: Any = ast.parse(f"f({settings}", mode="eval").body
                keywords = {k.arg: ast.literal_eval(k.value) for k in call.keywords}
                arguments = list(map(ast.literal_eval, call.args))
            except (SyntaxError, ValueError, AttributeError) as error:
                raise ValueError(
                    f"--oracle {self.oracle} must read like {name}(num_points=64)."
                ) from error
            return _SOLVERS[name](*arguments, **keywords)
        if not _is_import(self.oracle):
            raise ValueError(
                f"--oracle must be {', '.join(PROBLEMS)} or module:name, not {self.oracle}."
            )
        return oracle_from(self.oracle)


@dataclasses.dataclass
class Data:
    """The inputs."""

    inputs: str | None = None
    """A .npz, .npy, .mat, .pt or HDF5 file, or module:name. A benchmark can draw its own."""
    samples: int | None = None
    """How many to read or draw."""
    input_key: str | None = None
    """The name of the file's input array."""
    output_key: str | None = None
    """The name of its output array."""
    stride: int = 1
    """Keep every so many points."""
    frames: tuple[int, int] | None = None
    """Of a trajectory: the input's and the target's."""
    axes: str | None = None
    """A letter for each axis, such as stxy: s is samples, t time and c channels."""
    values: tuple[float, float] | None = None
    """What false and true stand for in boolean inputs."""
    drop_endpoint: bool | None = None
    """Whether the grid ends with a copy of its first point."""
    ignore_outputs: bool = False
    """Use the file's inputs alone."""

    def load(self, solver: Solver, key: jax.Array, count: Callable[[Problem], int]) -> Dataset:
        if self.samples is not None:
            check_count("--samples", self.samples)
        from_file = self.inputs is not None and not _is_import(self.inputs)
        if not from_file and self != Data(self.inputs, self.samples):
            raise ValueError("Of the options for the inputs, only --samples works without a file.")
        if self.inputs is None:
            problem = solver.problem("--inputs")
            return Dataset(problem.sample(key, self.samples or count(problem)), None, {})
        if not from_file:
            xs = _imported(self.inputs)
            xs = np.asarray(xs) if isinstance(xs, list) else xs
            return Dataset(trees.take(xs, slice(self.samples)), None, {})
        names = ("samples", "stride", "frames", "axes", "values", "drop_endpoint")
        options = {name: getattr(self, name) for name in names}
        data = load_dataset(self.inputs, inputs=self.input_key, outputs=self.output_key, **options)
        return dataclasses.replace(data, outputs=None) if self.ignore_outputs else data


@dataclasses.dataclass
class Budget:
    """How far an input may move. A benchmark has its own budget."""

    radius: float | None = None
    """The root mean square of a change, in the input's units."""
    relative: bool = False
    """Read the radius as a share of each sample's range."""
    p: float = 2
    """The norm of the radius, from 1 to inf."""
    flips: int | None = None
    """For two-valued inputs: how many entries may change."""
    constraint: str | None = None
    """module:name for any other constraint."""

    def build(self, solver: Solver, xs: Any) -> AbstractConstraint:
        if sum(option is not None for option in (self.radius, self.flips, self.constraint)) > 1:
            raise ValueError("Give only one of --radius, --flips and --constraint.")
        if self.radius is not None:
            return LpBall(self.radius, self.p, rms=True, relative=self.relative)
        if self.relative or self.p != 2:
            raise ValueError("--relative and --p need --radius.")
        if self.flips is not None:
            return Flips(self.flips, float(np.min(xs)), float(np.max(xs)))
        if self.constraint is not None:
            return _imported(self.constraint)
        return solver.problem("--radius, --flips or --constraint").constraint
