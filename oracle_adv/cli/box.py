"""`--box`: a design space from a TOML file."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import PyTree

from ..constraints.box import Box
from ..core import trees

_LIMITS = ("lower", "upper")
_KINDS = ("log", "integer", "categorical")
_EXAMPLE = "viscosity = { lower = 1e-4, upper = 0.1, log = true }"


@dataclasses.dataclass(frozen=True)
class BoxFile:
    """The parameters of a design space in the order of their file, each with its settings.

    Attributes:
        categories: The texts of each parameter that is given as a list of them.
    """

    path: Path
    parameters: dict[str, dict[str, Any]]
    categories: dict[str, tuple[str, ...]]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a file with a line such as `rate = { lower = 1, upper = 2 }` for each parameter."""
        try:
            parameters = tomllib.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise ValueError(f"--box {path} is not a TOML file: {error}") from error
        if not parameters:
            raise ValueError(f"--box {path} is empty. It needs lines such as `{_EXAMPLE}`.")
        categories = {
            name: tuple(texts) for name, texts in parameters.items() if _are_categories(texts)
        }
        for name, texts in categories.items():
            parameters[name] = {"lower": 0, "upper": len(texts) - 1, "categorical": True}
        for name, settings in parameters.items():
            if fault := _fault(settings):
                raise ValueError(f"In --box {path}, `{name}` {fault}, as in `{_EXAMPLE}`.")
        return cls(path, parameters, categories)

    def by_name(self) -> Box:
        """The box for inputs that are dictionaries."""
        settings: dict[str, Any] = {name: self._values(name) for name in _LIMITS + _KINDS}
        return Box(**settings)

    def fitted_to(self, xs: PyTree) -> Box:
        """The box for these inputs: a dictionary, or an array with a column for each parameter."""
        named = self.by_name()  # Its errors name the parameter.
        shapes = trees.shapes(xs)
        if isinstance(xs, dict) and set(xs) == set(self.parameters):
            return named
        if not isinstance(xs, dict) and shapes[1:] == (len(self.parameters),):
            columns = {
                setting: np.array(list(self._values(setting).values()))
                for setting in _LIMITS + _KINDS
            }
            return Box(**columns)
        raise ValueError(
            f"--box {self.path} has the parameters {', '.join(self.parameters)}, so the inputs "
            f"need these names, or a column for each. But they have the shape {shapes}."
        )

    def _values(self, setting: str) -> dict[str, Any]:
        return {name: own.get(setting, False) for name, own in self.parameters.items()}


def _are_categories(value: Any) -> bool:
    are_texts = isinstance(value, list) and all(isinstance(text, str) for text in value)
    return are_texts and 0 < len(value) == len(set(value))


def _fault(settings: Any) -> str | None:
    """What is wrong with one parameter's settings, if anything."""
    if not isinstance(settings, dict):
        return "must be a list of distinct texts, or a table"
    for setting, value in settings.items():
        if setting not in _LIMITS + _KINDS:
            return f"has `{setting}`, but can have only {', '.join(_LIMITS + _KINDS)}"
        if setting in _KINDS and not isinstance(value, bool):
            return f"needs true or false for `{setting}`"
    if not all(type(settings.get(limit)) in (int, float) for limit in _LIMITS):
        return "needs a number for `lower` and one for `upper`"
    return None
