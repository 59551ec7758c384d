"""Which arrays of a file are the inputs and the outputs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.errors import Argument, ArgumentError
from ..storage.pairs import FORMAT_VERSION
from .contents import Contents

# The name of an array, a group or a column. Several names stand for a dictionary.
Choice = str | tuple[str, ...]


class Names(NamedTuple):
    """The arrays, or the groups of arrays, to read.

    Attributes:
        inputs: The inputs, or a whole trajectory.
        outputs: The outputs, or the trajectory that follows the inputs, or `None`.
    """

    inputs: Choice
    outputs: Choice | None


_KNOWN_PAIRS = [
    ("inputs", "outputs"),
    ("input", "output"),
    ("x", "y"),
    ("a", "u"),
    ("coeff", "sol"),
    ("nu", "tensor"),
]
_COORDINATES = ("x", "t", "x-coordinate")


def as_choice(keyword: str, names: str | Sequence[str] | None) -> Choice | None:
    """Checks the caller's `inputs` or `outputs`."""
    if names is None or isinstance(names, str):
        return names
    several = tuple(names) if isinstance(names, Iterable) else ()
    are_names = all(isinstance(name, str) for name in several)
    if not several or not are_names or len(set(several)) < len(several):
        raise ArgumentError(Argument(keyword, names), " must be a name, or several that differ.")
    return several


def each_name(choice: Choice | None) -> tuple[str, ...]:
    """The names in a choice, however many there are."""
    return (choice,) if isinstance(choice, str) else choice or ()


def choose_names(file: Contents, inputs: Choice | None, outputs: Choice | None) -> Names:
    """Takes the names that the caller gave, and works out the others where there is no doubt."""
    for keyword, choice in (("inputs", inputs), ("outputs", outputs)):
        for name in each_name(choice):
            if name not in file.arrays and not file.children(name):
                raise file.error(Argument(keyword, name), " names no array.")
    if inputs is not None:
        return Names(inputs, outputs)

    version = file.number("format_version")
    if version is not None and "inputs" in file.names:
        if version > FORMAT_VERSION:
            raise ValueError(f"{file.path} has format version {version:g}. Upgrade oracle-adv.")
        if outputs is None and "outputs" in file.names:
            outputs = "outputs"
        return Names("inputs", outputs)

    pairs = _known_pairs(file)
    matching = [pair for pair in pairs if outputs in (None, pair.outputs)]
    if len(matching) == 1:
        return matching[0]
    if len(pairs) == 1 and outputs != pairs[0].inputs:
        return Names(pairs[0].inputs, outputs)
    if file.state is not None:
        return Names(file.state, outputs)

    candidates = [name for name in file.arrays if name not in each_name(outputs)]
    if outputs is not None or any(name in file.arrays for name in _COORDINATES):
        candidates = [name for name in candidates if _is_more_than_a_vector(file, name)]
    if len(candidates) == 1:
        return Names(candidates[0], outputs)
    raise file.error(
        "Say which arrays to read, with ", Argument("inputs"), " and ", Argument("outputs"), "."
    )


def _known_pairs(file: Contents) -> list[Names]:
    """The pairs with customary names, at the top of the file or together in one group."""
    names = file.names
    prefixes = {name[: name.rfind("/") + 1] for name in names}
    pairs = [
        (prefix + inputs, prefix + outputs)
        for prefix in sorted(prefixes)
        for inputs, outputs in _KNOWN_PAIRS
    ]
    return [
        Names(*pair) for pair in pairs if set(pair) <= names and not _are_coordinates(file, pair)
    ]


def _are_coordinates(file: Contents, pair: tuple[str, str]) -> bool:
    """Coordinates are often called x and y too. The data beside them is then at least as large."""
    first, _ = pair
    if not first.endswith("x") or first not in file.arrays:
        return False
    least = max(file.arrays[first].size, 2)
    return any(stored.size >= least for name, stored in file.arrays.items() if name not in pair)


def _is_more_than_a_vector(file: Contents, name: str) -> bool:
    stored = file.arrays[name]
    return stored.size > max(stored.shape, default=1)
