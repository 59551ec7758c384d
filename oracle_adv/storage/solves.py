"""The store of solves: every result of a solver, kept on disk under its exact input.

A store is a folder. `solves.sqlite` holds the results, and the claims on inputs that are being
solved. A claim counts only while its owner holds a lock on a file in `claims/`. The system drops
that lock when the owner dies, so no claim depends on a clock, and a solve may take days.
"""

import contextlib
import enum
import os
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np
from jaxtyping import PyTree

from ..core.errors import Argument, ArgumentError
from .database import Database
from .encoding import Encoded, UnknownContainer, decode, encode, structure_of

FORMAT_VERSION = 1
FILE_NAME = "solves.sqlite"

_APPLICATION_ID = int.from_bytes(b"oadv")
_PAGE_ROWS = 500  # Rows read in one transaction, during which no other process can commit.
_TABLES = (
    "CREATE TABLE solver (name TEXT NOT NULL, version TEXT)",
    "CREATE TABLE claims (digest BLOB PRIMARY KEY, owner TEXT NOT NULL) WITHOUT ROWID",
    # A failure has a cause and no output. The arrays come last, so that a scan can skip them.
    """CREATE TABLE solves (
        id INTEGER PRIMARY KEY,
        digest BLOB NOT NULL UNIQUE,
        cause TEXT,
        input_layout TEXT NOT NULL,
        output_layout TEXT,
        output BLOB,
        input BLOB NOT NULL
    )""",
)
# The first output of an input stays, so that all who share the store see the same one.
_INSERT = """
    INSERT INTO solves (digest, cause, input_layout, output_layout, output, input)
    VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (digest) DO UPDATE
    SET cause = excluded.cause, output_layout = excluded.output_layout, output = excluded.output
    WHERE solves.cause IS NOT NULL
"""


class Solved(NamedTuple):
    """The output of a solve, as a pytree of NumPy arrays."""

    output: PyTree[np.ndarray]

    def is_close(self, other: PyTree, tolerance: float) -> bool:
        """Whether each leaf of another output is within this relative error of ours.

        Entries that ours lacks, which a mask covers, do not count.
        """
        ours, theirs = jax.tree.leaves(self.output), jax.tree.leaves(other)
        if list(map(np.shape, ours)) != list(map(np.shape, theirs)):
            return False
        for a, b in zip(ours, theirs, strict=True):
            a, b = (np.asarray(leaf, np.float64)[np.isfinite(a)] for leaf in (a, b))
            if not np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a):
                return False
        return True


class Failed(NamedTuple):
    """Why a solve failed."""

    cause: str


class Claim(enum.Enum):
    """Who is to solve an input that the store lacks: the caller, or whoever claimed it first."""

    MINE = "mine"
    TAKEN = "taken"


class SolveStore:
    """The solves of one solver. Threads and processes may share it, and it needs no closing.

    Inputs and outputs are single samples, each a pytree of NumPy arrays. Two inputs are the same
    if their structures, dtypes, shapes and bits are. To solve a list of inputs once:

        while inputs:
            with store.claim(inputs) as answers:
                for x, answer in zip(inputs, answers):
                    if answer is Claim.MINE:
                        store.record(x, Solved(solve(x)))
            inputs = [x for x, answer in zip(inputs, answers) if answer is Claim.TAKEN]
            time.sleep(0.1)

    A write that fails, as on a full disk, raises an `OSError` and leaves the store as it was.

    Args:
        path: The store's folder, which is made if needed.
        solver: The solver's name. A store that another solver wrote is refused.
        version: The solver's version. A store that another version wrote is refused.
    """

    def __init__(self, path: str | os.PathLike, *, solver: str, version: str | None):
        self.path = Path(path).absolute()
        self._database = Database(self.path / FILE_NAME)
        self._structures: dict[str, Any] = {}  # The `PyTreeDef` of each layout of an output.
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, but a store of solves is a folder.")
        if not self._database.path.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            self._database.path.touch()
        writer = self._database.read(self._writer) or self._create(solver, version)
        self._refuse_another(writer, solver, version)

    def lookup(self, inputs: Sequence[PyTree]) -> list[Solved | Failed | None]:
        """What the store holds for each input, or `None`."""
        digests = [encode(x).digest() for x in inputs]
        return self._lookup(digests)

    @contextlib.contextmanager
    def claim(self, inputs: Sequence[PyTree]) -> Iterator[list[Solved | Failed | Claim]]:
        """Looks the inputs up, and reserves the missing ones until the block or the process ends.

        Solve and `record` those that are `Claim.MINE` inside the block. Those that are
        `Claim.TAKEN` are being solved by someone else, or occur earlier in the same list. Claim
        them again later. Never wait for them while your own claims are neither started nor
        released, since their owner may be waiting for yours.
        """
        digests = [encode(x).digest() for x in inputs]
        known = self._lookup(digests)
        missing = [digest for digest, found in zip(digests, known, strict=True) if found is None]
        if not missing:
            yield [found for found in known if found is not None]
            return
        with self._as_owner() as owner:
            claimed = iter(self._database.write(lambda db: self._claim(db, missing, owner)))
            yield [next(claimed) if found is None else found for found in known]

    def record(self, x: PyTree, outcome: Solved | Failed) -> None:
        """Writes one result to disk. An output replaces a failure, and is never replaced."""
        self.record_all([x], [outcome])

    def record_all(self, inputs: Sequence[PyTree], outcomes: Sequence[Solved | Failed]) -> None:
        """Writes results that finished together, at little more than the cost of one."""
        rows = [self._row(x, outcome) for x, outcome in zip(inputs, outcomes, strict=True)]

        def insert(db: sqlite3.Connection) -> None:
            db.executemany(_INSERT, rows)
            db.executemany("DELETE FROM claims WHERE digest = ?", [row[:1] for row in rows])

        self._database.write(insert)

    def expect(self, output: PyTree) -> None:
        """Shows the store an output, so that it can return others in the same containers.

        Dictionaries, lists, tuples and a module's named tuples need none. An output in any other
        class counts as missing until one like it has been shown, or recorded, in this process.
        """
        self._structures[encode(output).layout] = jax.tree.structure(output)

    def forget_failures(self) -> int:
        """Deletes the failures, so that their inputs are solved again. It returns their number."""
        delete = "DELETE FROM solves WHERE cause IS NOT NULL"
        return self._database.write(lambda db: db.execute(delete).rowcount)

    def _row(self, x: PyTree, outcome: Solved | Failed) -> tuple:
        given = encode(x)
        if isinstance(outcome, Failed):
            # What a program printed may not be valid Unicode, which SQLite requires.
            cause = outcome.cause.encode(errors="replace").decode()
            return (given.digest(), cause, given.layout, None, None, given.data)
        output = encode(outcome.output)
        self._structures[output.layout] = jax.tree.structure(outcome.output)
        return (given.digest(), None, given.layout, output.layout, output.data, given.data)

    def _lookup(self, digests: list[bytes]) -> list[Solved | Failed | None]:
        found = []
        for start in range(0, len(digests), _PAGE_ROWS):
            page = digests[start : start + _PAGE_ROWS]
            found += self._database.read(lambda db, page=page: [self._find(db, d) for d in page])
        return found

    def _find(self, db: sqlite3.Connection, digest: bytes) -> Solved | Failed | None:
        select = "SELECT cause, output_layout, output FROM solves WHERE digest = ?"
        row = db.execute(select, (digest,)).fetchone()
        if row is None:
            return None
        cause, layout, data = row
        if cause is not None:
            return Failed(cause)
        if layout not in self._structures:
            try:
                self._structures[layout] = structure_of(layout)
            except UnknownContainer:
                return None
        return Solved(decode(Encoded(layout, data), self._structures[layout]))

    def _claim(
        self, db: sqlite3.Connection, digests: list[bytes], owner: str
    ) -> list[Solved | Failed | Claim]:
        for (other,) in db.execute("SELECT DISTINCT owner FROM claims").fetchall():
            if not self._is_alive(other):
                db.execute("DELETE FROM claims WHERE owner = ?", (other,))

        def claim_one(digest: bytes) -> Solved | Failed | Claim:
            found = self._find(db, digest)  # It may have been recorded since the look-up.
            if found is not None:
                return found
            added = db.execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", (digest, owner))
            return Claim.MINE if added.rowcount else Claim.TAKEN

        return [claim_one(digest) for digest in digests]

    @contextlib.contextmanager
    def _as_owner(self) -> Iterator[str]:
        """Yields a new name under which to claim, which is alive until the block ends."""
        owner = uuid.uuid4().hex
        try:
            with self._lock_of(owner):
                yield owner
        finally:
            Path(self._lock_of(owner).lock_file).unlink(missing_ok=True)

    def _is_alive(self, owner: str) -> bool:
        lock = self._lock_of(owner)
        try:
            with lock:
                pass
        except filelock.Timeout:
            return True
        Path(lock.lock_file).unlink(missing_ok=True)
        return False

    def _lock_of(self, owner: str) -> filelock.BaseFileLock:
        path = self.path / "claims" / f"{Path(owner).name}.lock"
        return filelock.FileLock(path, timeout=0, thread_local=False)

    def _writer(self, db: sqlite3.Connection) -> tuple[str, str | None] | None:
        return _read_solver(db, self._database.path)

    def _create(self, solver: str, version: str | None) -> tuple[str, str | None]:
        def create(db: sqlite3.Connection) -> tuple[str, str | None]:
            writer = self._writer(db)  # Another process may have been faster.
            if writer is not None:
                return writer
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            for table in _TABLES:
                db.execute(table)
            db.execute("INSERT INTO solver VALUES (?, ?)", (solver, version))
            return solver, version

        return self._database.write(create)

    def _refuse_another(
        self, writer: tuple[str, str | None], solver: str, version: str | None
    ) -> None:
        stored_solver, stored_version = writer
        if stored_solver != solver:
            raise ArgumentError(
                f"{self.path} holds the solves of `{stored_solver}`, but this solver is "
                f"`{solver}`. Give each solver its own ",
                Argument("store"),
                ".",
            )
        if stored_version != version:
            raise ArgumentError(
                f"{self.path} holds the solves of `{solver}` with ",
                Argument("version", stored_version),
                ", but this one has ",
                Argument("version", version),
                ". If its results have changed, choose a new ",
                Argument("store"),
                " or delete that folder. Otherwise pass the old version.",
            )


def is_store(path: Path) -> bool:
    """Whether a path is the folder of a store."""
    return (path / FILE_NAME).is_file()


def solver_of(path: Path) -> tuple[str, str | None] | None:
    """The name and the version of a store's solver, or `None` if there is no store."""
    file = path / FILE_NAME
    return Database(file).read(lambda db: _read_solver(db, file)) if is_store(path) else None


def count_pairs(path: Path) -> int:
    """How many solves have succeeded, which is none if there is no store."""
    if solver_of(path) is None:
        return 0
    select = "SELECT COUNT(*) FROM solves WHERE cause IS NULL"
    return Database(path / FILE_NAME).read(lambda db: db.execute(select).fetchone()[0])


def read_pairs(path: Path) -> Iterator[tuple[Encoded, Encoded]]:
    """The input and the output of each solve that succeeded, in the order of their recording."""
    columns = "input_layout, input, output_layout, output"
    for input_layout, given, output_layout, output in _scan(path, columns, "cause IS NULL"):
        yield Encoded(input_layout, given), Encoded(output_layout, output)


def read_failures(path: Path) -> Iterator[tuple[Encoded, str]]:
    """The input and the cause of each solve that failed."""
    for layout, given, cause in _scan(path, "input_layout, input, cause", "cause IS NOT NULL"):
        yield Encoded(layout, given), cause


def _scan(path: Path, columns: str, condition: str) -> Iterator[tuple]:
    """Reads rows a page at a time, so that a run that is still recording is not held up."""
    database = Database(path / FILE_NAME)
    select = f"SELECT id, {columns} FROM solves WHERE id > ? AND {condition} ORDER BY id LIMIT ?"
    last_id = 0

    def next_page(db: sqlite3.Connection) -> list[tuple]:
        if not _has_tables(db, database.path):
            return []
        return db.execute(select, (last_id, _PAGE_ROWS)).fetchall()

    while page := database.read(next_page):
        last_id = page[-1][0]
        yield from (row[1:] for row in page)


def _read_solver(db: sqlite3.Connection, file: Path) -> tuple[str, str | None] | None:
    """The name and the version of the store's solver, or `None` if the file is still empty."""
    if not _has_tables(db, file):
        return None
    return db.execute("SELECT name, version FROM solver").fetchone()


def _has_tables(db: sqlite3.Connection, file: Path) -> bool:
    """Whether a store's file has been set up. It refuses a foreign or a newer file."""
    if db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
        return False
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise ValueError(f"{file} is an SQLite file, but not a store of solves.")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{file} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade oracle-adv."
        )
    return True
