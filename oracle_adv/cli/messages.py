"""Errors in the command line's terms."""

import contextlib
import shlex
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import jax

from ..core.errors import Argument, ArgumentError


class Switch(NamedTuple):
    """An option that takes no value, and passes one fixed value to the library."""

    option: str
    value: bool | None


OVERWRITE = Switch("--overwrite", True)
IGNORE_OUTPUTS = Switch("--ignore-outputs", None)


@contextlib.contextmanager
def spelled_as(**options: str | Switch) -> Iterator[None]:
    """Makes the errors of a block name options, given for each of the library's keywords.

    Each call of the library has its own block, since one keyword may stand for several options.
    For instance `samples` is `--samples` when a file is read, but `--attacked` in an audit. A
    keyword with no option keeps its Python spelling.
    """

    def spell(argument: Argument) -> str:
        option = options.get(argument.name)
        if option is None:
            return str(argument)
        if isinstance(option, Switch):
            return option.option if argument.value is option.value else str(argument)
        if argument.value is ...:
            return option
        values = argument.value if isinstance(argument.value, tuple | list) else [argument.value]
        return f"{option} {shlex.join(map(str, values))}"

    try:
        yield
    except ArgumentError as error:
        raise ValueError(error.message(spell)) from error


def one_line(error: Exception) -> str:
    """What to tell the user about an error, in place of a traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, jax.errors.JAXTypeError):
        return (
            f"A model or an oracle is not written in JAX ({lines[0]}). Wrap a NumPy function in "
            "`oracle_adv.ExternalOracle`."
        )
    message = " ".join(lines)
    if isinstance(error, OSError | ValueError | TypeError | RuntimeError | ImportError):
        return message
    # The others, such as a KeyError or a failed assertion, say little without their origin.
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {origin.filename}, line {origin.lineno}: {message}"
