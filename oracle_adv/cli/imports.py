"""Loading a user's own models, oracles and inputs from `module:name`."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ..core.frameworks import is_torch
from ..external.torch_model import TorchModel
from ..models.saving import load_model
from ..oracles.function import FunctionOracle
from ..oracles.protocol import AbstractOracle
from .messages import spelled_as


def is_import(spec: str) -> bool:
    """Whether an option's value reads `module:name`, and is not the name of a file."""
    return not os.path.exists(spec) and re.fullmatch(r".+:[\w.]+", spec) is not None


def import_object(spec: str) -> Any:
    """The object that `module:name` or `path/to/module.py:name` names."""
    module, _, name = spec.rpartition(":")
    try:
        if module.endswith(".py"):
            found = _import_file(Path(module).resolve())
        else:
            sys.path.insert(0, os.getcwd())
            found = importlib.import_module(module)
        for attribute in name.split("."):
            found = getattr(found, attribute)
    except SystemExit as error:  # Passing this on could end a release gate with status 0.
        raise ImportError(
            f"Loading {spec} called `sys.exit({error.code!r})`. Put that call under "
            '`if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise ImportError(f"Loading {spec} failed with {type(error).__name__}: {error}") from error
    return found


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """Runs a Python file as a module, apart from any other file of the same name.

    Two versions of a model often lie in two folders under one file name, and so do the files that
    they import. So the module is named by its whole path, and its neighbours are forgotten
    afterwards.
    """
    spec = importlib.util.spec_from_file_location(str(path), path)
    assert spec is not None and spec.loader is not None  # Every path that ends in .py has both.
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    already_loaded = set(sys.modules)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    for name in set(sys.modules) - already_loaded:
        file = getattr(sys.modules[name], "__file__", None)
        if file is not None and Path(file).parent == path.parent:
            del sys.modules[name]
    return module


def model_from(spec: str, like: str | None, add_channel: bool = False) -> Callable:
    """The model in a saved file, or at `module:name`."""
    if is_import(spec):
        model = import_object(spec)
        _check_takes_an_input(model, spec)
        return _bridged(model, add_channel)
    if not os.path.isfile(spec):
        raise FileNotFoundError(f"There is no model file {spec}. Give a file, or module:name.")
    if spec.endswith(".py"):
        raise ValueError(f"--model {spec} names a module. Add the model's name, as {spec}:name.")
    if like is None and spec.endswith((".pt", ".pth", ".ckpt")):
        raise ValueError(
            f"--model {spec} is a PyTorch file, which does not say how to build its network. Build "
            "the module in a Python file, and give it as --like module:name."
        )
    template = None if like is None else _bridged(import_object(like), add_channel)
    with spelled_as(like="--like module:name"):
        return load_model(spec, like=template)


def _bridged(model: Any, add_channel: bool) -> Callable:
    return TorchModel(model, add_channel=add_channel) if is_torch(model) else model


def _check_takes_an_input(model: Any, spec: str) -> None:
    """Raises for what can only make a model, such as its class or a function of no arguments."""
    takes_nothing = inspect.isfunction(model) and not inspect.signature(model).parameters
    if takes_nothing or inspect.isclass(model):
        raise TypeError(
            f"--model must be the model itself, but {spec} seems to make one. Call it in its "
            "module, and name the result."
        )


def oracle_from(spec: str) -> AbstractOracle:
    """The oracle, or the JAX function, at `module:name`."""
    oracle = import_object(spec)
    return oracle if isinstance(oracle, AbstractOracle) else FunctionOracle(oracle)


def load_array(spec: str | None) -> PyTree:
    """The array in a `.npy` file, or the array or pytree at `module:name`."""
    if spec is None:
        return None
    return import_object(spec) if is_import(spec) else np.load(spec)
