"""The file from which a killed run resumes."""

import dataclasses
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from ..storage.atomic import remove_partial
from ..storage.tensors import FileKind, restore
from .budget import Spent
from .history import Epoch
from .settings import Fingerprint, first_difference

T = TypeVar("T")
NAME = "checkpoint.safetensors"
_FILE = FileKind("oracle_adv.checkpoint", version=1, writer="train")
_PAUSE = 20  # Training between writes, as a multiple of the last write's time.


class CannotResume(ValueError):
    """A checkpoint is damaged, or belongs to another run."""


class Checkpoint:
    """One file in a directory. Nothing is written until its settings are known to match."""

    def __init__(self, directory: str | os.PathLike):
        self.path = Path(directory) / NAME
        if self.path.parent.is_file():
            raise NotADirectoryError(f"{directory} is a file, but checkpoints need a directory.")
        try:
            self.tensors, self.header = _FILE.read(self.path) if self.path.exists() else ({}, {})
        except ValueError as error:
            raise CannotResume(error) from error
        self.settings: Fingerprint = {}
        self.due = 0.0

    @property
    def exists(self) -> bool:
        """Whether there is a run to resume."""
        return bool(self.header)

    def require(self, settings: Fingerprint) -> None:
        """Adds to this run's settings, and raises if the file's run had others."""
        self.settings |= settings
        saved = self.header.get("settings", {})
        root = lambda name: name.replace("[", ".").split(".")[0]
        roots = set(map(root, settings))
        shared = {name: value for name, value in saved.items() if root(name) in roots}
        if difference := first_difference(shared, settings):
            raise self.refusal(difference)

    def refusal(self, difference: str) -> CannotResume:
        """The error for a run that is not the file's."""
        return CannotResume(
            f"{self.path} belongs to a run with other settings: {difference}. Pass the same "
            "arguments to resume it, or another `directory` to start afresh."
        )

    def load_rows(self, name: str, like: PyTree) -> PyTree:
        """A batch of the file, of any length, with rows like those of `like`."""
        prefix = f"[{name!r}]"
        tensors = {key: a for key, a in self.tensors.items() if key.startswith(prefix)}
        count = len(next(iter(tensors.values())))
        like = jax.tree.map(lambda a: np.broadcast_to(a[:1], (count, *a.shape[1:])), like)
        return restore(tensors, {name: like}, self.path, "this run")[name]

    def load(self, like: dict[str, Any]) -> tuple[dict[str, Any], Spent, list[Epoch]]:
        """The arrays, what the run had spent, and its history."""
        tensors, self.tensors = self.tensors, {}
        history = [Epoch(**row) for row in json.loads(tensors.pop("['history']").tobytes())]
        arrays = restore(tensors, like, self.path, "this run")
        remove_partial(self.path)
        return arrays, Spent(**self.header["spent"]), history

    def save(self, arrays: dict[str, Any], spent: Spent, history: list[Epoch]) -> None:
        """Replaces the file in one step."""
        start = time.perf_counter()
        # A long history would outgrow the header, which safetensors limits.
        rows = np.frombuffer(json.dumps([vars(row) for row in history]).encode(), np.uint8)
        header = {"settings": self.settings, "spent": dataclasses.asdict(spent)}
        _FILE.write(self.path, arrays | {"history": rows}, header)
        self.due = start + (1 + _PAUSE) * (time.perf_counter() - start)

    @property
    def is_due(self) -> bool:
        """Whether a write now keeps checkpoints under 5% of the run's time."""
        return time.perf_counter() >= self.due


def resume_or_replace(run: Callable[[], T], directory: Path, replace: bool) -> T:
    """Runs a job that keeps checkpoints. With `replace`, those of another job give way."""
    try:
        return run()
    except CannotResume:
        if not replace:
            raise
    shutil.rmtree(directory)
    return run()
