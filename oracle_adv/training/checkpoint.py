"""The file from which a killed run resumes."""

import dataclasses
import enum
import json
import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core.errors import Argument, ArgumentError
from ..oracles.labels import Labelled
from ..oracles.ledger import Ledger
from ..storage.atomic import remove_partial
from ..storage.tensors import FileKind, restore
from .history import Epoch
from .limits import Spent
from .packing import pack_solves, unpack_solves
from .settings import Fingerprint, describe, first_difference

NAME = "checkpoint.safetensors"
_FILE = FileKind("oracle_adv.checkpoint", version=2, writer="train")
_PAUSE = 20  # Training between writes, as a multiple of the last write's time.


class DefaultLoss(enum.StrEnum):
    """What `loss=None` stands for in a run. In format version 1 it was always `RELATIVE`."""

    RELATIVE = "relative"
    SPREAD = "spread"


class CannotResume(ArgumentError):
    """A checkpoint is damaged, or belongs to another run.

    The first piece of its message says why, and the others say how to start afresh.
    """


def _cannot_resume(reason: str) -> CannotResume:
    return CannotResume(reason, " To start afresh, pass another ", Argument("directory"), ".")


class Saved(NamedTuple):
    """All that changes during a run: its arrays by name, what it has spent, and its history."""

    arrays: dict[str, Any]
    spent: Spent
    history: list[Epoch]


class Checkpoint:
    """The checkpoint file of a directory, which need not exist yet.

    A run first shows that the file is its own, with `require_arguments`, `require_behaviour` and
    the oracle's labels. Only then does it load or replace the file.
    """

    def __init__(self, directory: str | os.PathLike):
        self.path = Path(directory) / NAME
        if self.path.parent.is_file():
            raise NotADirectoryError(f"{directory} is a file, but checkpoints need a directory.")
        self._tensors: dict[str, np.ndarray] = {}
        self._header: dict[str, Any] = {}
        if self.path.exists():
            try:
                self._tensors, self._header = _FILE.read(self.path)
            except ValueError as error:
                raise _cannot_resume(f"{str(error).removesuffix('.')}.") from error
        self._settings: dict[str, str | list[float]] = {}
        self._next_write = 0.0

    @property
    def exists(self) -> bool:
        """Whether there is a run to resume."""
        return bool(self._header)

    @property
    def default_loss(self) -> DefaultLoss:
        """The default loss of the run to resume, or else that of a new run."""
        if not self.exists:
            return DefaultLoss.SPREAD
        return DefaultLoss(self._header.get("default_loss", DefaultLoss.RELATIVE))

    @property
    def rounds(self) -> dict[str, Any]:
        """How far the run to resume has come, if it goes in rounds. Otherwise it is empty."""
        return self._header.get("rounds", {})

    @property
    def is_due(self) -> bool:
        """Whether a write now keeps checkpoints under 5% of the run's time."""
        return time.perf_counter() >= self._next_write

    def require_arguments(self, **arguments: Any) -> None:
        """Notes this run's arguments, and raises if the file's run had others."""
        described = {}
        for name, value in arguments.items():
            described |= describe(name, value)
        self._require(described, kind=str)

    def require_behaviour(self, trials: Mapping[str, list[float]]) -> None:
        """Notes what this run's functions return, and raises if the file's returned otherwise."""
        self._require(trials, kind=list)

    def _require(self, settings: Fingerprint, kind: type) -> None:
        self._settings |= settings
        saved = self._header.get("settings", {})
        of_kind = {name: value for name, value in saved.items() if isinstance(value, kind)}
        difference = first_difference(of_kind, settings)
        if difference is not None:
            raise self.refusal(difference)

    def refusal(self, difference: str) -> CannotResume:
        """The error for a run that differs in this way from the file's."""
        return _cannot_resume(
            f"{self.path} belongs to a run with other settings: {difference}. Pass the same "
            "arguments to resume it."
        )

    def holds(self, name: str) -> bool:
        """Whether the file has arrays under this name."""
        return any(path.startswith(f"['{name}']") for path in self._tensors)

    def load_pairs(self, name: str, like: Labelled) -> Labelled:
        """All the file's pairs under this name, given some that are shaped like them."""
        tensors = {path: a for path, a in self._tensors.items() if path.startswith(f"['{name}']")}
        count = len(tensors[f"['{name}'].status"])
        like = jax.tree.map(lambda a: np.broadcast_to(a[:1], (count, *a.shape[1:])), like)
        return restore(tensors, {name: like}, self.path, "this run")[name]

    def load_solves(self, into: Ledger) -> None:
        """Adds the file's solves to a ledger. It must come before `load`."""
        names = {name: f"['solves']['{name}']" for name in ("index", "data")}
        if names["index"] in self._tensors:
            unpack_solves({name: self._tensors.pop(path) for name, path in names.items()}, into)

    def load(self, like: dict[str, Any]) -> Saved:
        """What the file holds, with its arrays in the structure of `like`. It can be read once."""
        tensors = self._tensors
        self._tensors = {}  # Their memory is freed as soon as the run has its own copies.
        history = [Epoch(**row) for row in json.loads(tensors.pop("['history']").tobytes())]
        arrays = restore(tensors, like, self.path, "this run")
        remove_partial(self.path)
        return Saved(arrays=arrays, spent=Spent(**self._header["spent"]), history=history)

    def save(self, saved: Saved, ledger: Ledger, rounds: dict[str, Any] | None = None) -> None:
        """Replaces the file in one step. Only a run in rounds gives `rounds`."""
        start = time.perf_counter()
        # The history is a tensor of bytes, since safetensors limits the size of the header.
        history = json.dumps([vars(epoch) for epoch in saved.history]).encode()
        tensors = saved.arrays | {"history": np.frombuffer(history, np.uint8)}
        tensors["solves"] = pack_solves(ledger)
        header = {
            "settings": self._settings,
            "default_loss": self.default_loss,
            "spent": dataclasses.asdict(saved.spent),
            "rounds": rounds or {},
        }
        _FILE.write(self.path, tensors, header)
        self._next_write = start + (1 + _PAUSE) * (time.perf_counter() - start)


def resume_or_replace[T](job: Callable[[], T], directory: Path, overwrite: bool) -> T:
    """Runs a job that keeps checkpoints under a directory of its own, and so resumes it.

    If they cannot be resumed, `overwrite` deletes them and starts again. Without it the error
    names `overwrite` as the way out, since whoever started the job did not choose `directory`.
    """
    try:
        return job()
    except CannotResume as error:
        if not overwrite:
            way_out = Argument("overwrite", True)
            raise CannotResume(error.args[0], " To start afresh, pass ", way_out, ".") from None
    shutil.rmtree(directory)
    return job()
