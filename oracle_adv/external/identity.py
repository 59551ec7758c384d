"""The name by which a store knows a solver."""

import functools
import inspect
import numbers
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..oracles.memory import Identity


def identify(forward: Callable, *, name: str | None, version: str | int | None) -> Identity:
    """The identity of a solver, with the user's own name and version if they gave them.

    The default name is such as `heat.solve(viscosity=0.1)`. It starts with the file's name and not
    the module's, which is `__main__` in a script and something else when that is imported.
    """
    function, arguments = inspect.unwrap(forward), []
    while isinstance(function, functools.partial):
        arguments += map(_plain_text, function.args)
        arguments += [f"{key}={_plain_text(v)}" for key, v in sorted(function.keywords.items())]
        function = inspect.unwrap(function.func)

    is_object = not inspect.isroutine(function) and not getattr(function, "__name__", None)
    definition: Any = type(function) if is_object else function
    module = sys.modules.get(getattr(definition, "__module__", None) or "")
    file = _file_of(definition) or _file_of(module)
    if name is None:
        name = str(getattr(definition, "__qualname__", None) or definition.__name__)
        name = name if file is None else f"{file.stem}.{name}"
        name += f"({', '.join(arguments)})" if arguments else ""
    return Identity(name, None if version is None else str(version), file)


def _file_of(definition: Any) -> Path | None:
    """The Python file of a function or a module. A notebook has none, nor has a library's ufunc."""
    variables = getattr(definition, "__globals__", None) or getattr(definition, "__dict__", {})
    file = Path(variables.get("__file__") or "")
    return file.absolute() if file.is_file() and file.stem != "__init__" else None


def _plain_text(value: Any) -> str:
    """Numbers and strings as they are. The text of any other value may change between runs."""
    return str(value) if isinstance(value, numbers.Number | str) else "..."
