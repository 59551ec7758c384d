"""A bounded cache of compiled programs on disk, so that a second command need not compile them.

JAX reads and writes the entries, under a lock, and bounds their total size. This file chooses the
folder, and makes up for what JAX leaves out: a bound on the number of entries, and repairs.
"""

import contextlib
import hashlib
import os
import platform
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

MAX_BYTES = 256 * 2**20
MAX_ENTRIES = 512  # Before each write JAX opens a file for every entry, so their number costs time.
_LOCK_SECONDS = 2

_SETTINGS = {
    "jax_compilation_cache_max_size": MAX_BYTES,
    # A command runs many small programs. JAX's default would keep only those that took a second.
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    # XLA's own caches for GPUs would grow outside the bound.
    "jax_persistent_cache_enable_xla_caches": "none",
    # Finding a program in the cache takes lowering it first, which is quicker without these.
    "jax_traceback_in_locations_limit": 0,
}


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Keeps the programs that a block compiles in the user's cache folder.

    It does nothing if the user has set up or turned off JAX's cache, or if the folder is unusable.
    """
    folder = _usable_folder() if _is_left_to_us() else None
    if folder is None:
        yield
        return
    settings = {name: value for name, value in _SETTINGS.items() if name.upper() not in os.environ}
    with (
        _jax_settings(jax_compilation_cache_dir=str(folder), **settings),
        _emptied_if_damaged(folder),
    ):
        yield


def cache_folder() -> Path:
    """The folder for this kind of CPU, since machines that share a home may differ in theirs.

    Programs use every instruction that the CPU which compiled them has. JAX's keys do not promise
    to tell CPUs apart: they may name the device only as "cpu".
    """
    digest = hashlib.sha256(_describe_cpu().encode()).hexdigest()
    root = platformdirs.user_cache_path("oracle-adv", appauthor=False)
    return root / f"{platform.machine()}-{digest[:12]}"


def _describe_cpu() -> str:
    """The CPU's model and instructions where Linux lists them, and otherwise the machine's name."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    fields = ("model name", "flags", "CPU part", "Features")  # Two for x86, and two for Arm.
    description = sorted({line for line in lines if line.startswith(fields)})
    return "\n".join(description) or platform.node()


def _is_left_to_us() -> bool:
    settings = jax.config.values
    return (
        settings["jax_enable_compilation_cache"]
        and settings["jax_compilation_cache_max_size"] != 0
        and settings["jax_compilation_cache_dir"] is None
    )


def _usable_folder() -> Path | None:
    """The cache's folder, trimmed, or `None` if it cannot be written or locked."""
    try:
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Its entries are run as code.
        tempfile.TemporaryFile(dir=folder).close()
        _trim(folder, keep=MAX_ENTRIES)
    except OSError, RuntimeError:  # The second is for a missing home, or a disk with no locks.
        return None
    return folder


def _trim(folder: Path, keep: int) -> None:
    """Deletes all but the entries that were used last, and any that was left half written.

    JAX writes an entry as `KEY-cache`, and then the time of its last use as `KEY-atime`. While one
    entry lacks that second file, JAX can add no others.
    """
    with filelock.FileLock(folder / ".lockfile", timeout=_LOCK_SECONDS):  # The lock that JAX takes.
        stamps = sorted(folder.glob("*-atime"), key=os.path.getmtime, reverse=True)
        kept = {stamp.name.removesuffix("-atime") for stamp in stamps[:keep]}
        for path in [*folder.glob("*-cache"), *stamps]:
            key, _, _ = path.name.rpartition("-")
            if key not in kept:
                path.unlink()


@contextlib.contextmanager
def _jax_settings(**settings: Any) -> Iterator[None]:
    previous = {name: jax.config.values[name] for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(previous)


def _apply(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # JAX otherwise stays with the first folder that it opened.


@contextlib.contextmanager
def _emptied_if_damaged(folder: Path) -> Iterator[None]:
    """Empties the cache after a block in which JAX could not read or write an entry.

    JAX then warns and compiles the program afresh, but never replaces the entry. So it would warn
    in every later command, and on a full disk for every program.
    """
    failures = []
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any) -> None:
        filename = details[0]
        if Path(filename).match("jax/_src/compiler.py"):
            failures.append(message)
        else:
            show_other(message, category, *details)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", module=r"jax\._src\.compiler$")
            warnings.showwarning = show
            yield
    finally:
        if failures:
            print(f"oracle-adv: clearing the cache in {folder}. {failures[0]}", file=sys.stderr)
            with contextlib.suppress(OSError):
                _trim(folder, keep=0)
