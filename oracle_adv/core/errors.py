"""Errors that name the caller's arguments as data, so that each interface can spell them its way.

In Python an argument is a keyword, such as `max_solves=10`. On the command line the same one is an
option, such as `--max-solves 10`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Argument:
    """A mention of one argument in an error message.

    Attributes:
        name: Its keyword in Python.
        value: The value that was given, or the one to give. The default mentions the name alone.
    """

    name: str
    value: Any = ...

    def __str__(self) -> str:
        return f"`{self.name}`" if self.value is ... else f"`{self.name}={self.value!r}`"


class ArgumentError(ValueError):
    """A mistake in a call, or a problem that another argument would settle.

    Its message is made of pieces of text and of `Argument`s, which are joined as they are:

        raise ArgumentError(Argument("max_solves", 3), " is too few: it takes 12.")
    """

    def __str__(self) -> str:
        return self.message(spell=str)

    def message(self, spell: Callable[[Argument], str]) -> str:
        """The message, with each argument written by `spell`."""
        pieces = [spell(part) if isinstance(part, Argument) else str(part) for part in self.args]
        return "".join(pieces)


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong type."""


class AlreadyExists(ArgumentError, FileExistsError):
    """A result would replace an earlier one, and the caller has not allowed that."""

    def __init__(self, *parts: str | Argument):
        # `OSError` would read several parts as an error number, its text and a file name.
        super().__init__()
        self.args = parts

    def __reduce__(self) -> tuple[type, tuple]:
        # Dask's way of pickling errors calls `__new__`, which fails with these two bases.
        return type(self), self.args
