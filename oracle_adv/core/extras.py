"""Importing the packages that only some features need."""

import importlib
from types import ModuleType


def require_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Imports a module, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs `{module}`. Install it with `pip install {module}`, or with "
            f'`pip install ".[{extra}]"` in a clone of oracle-adv.',
            name=error.name,
        ) from error
