"""Transactions on an SQLite file that threads and processes share.

The file keeps SQLite's default rollback journal. The write-ahead log would commit faster, but it
needs memory that all the processes share, and so corrupts a file that two nodes of a cluster use.
"""

import contextlib
import logging
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path

_LOG = logging.getLogger("oracle_adv")

# SQLite cannot be interrupted while it waits for a lock, so it waits in short spells.
_SPELL_SECONDS = 0.25
_SPELLS_BEFORE_WARNING = 120
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Database:
    """An SQLite file. It is open only during a transaction, so there is nothing to close."""

    def __init__(self, path: Path):
        self.path = path.absolute()
        self._turn = threading.Lock()  # Threads queue here, which is faster than SQLite's polling.

    def read[Result](self, job: Callable[[sqlite3.Connection], Result]) -> Result:
        """Runs a job that sees the file as it was at one moment."""
        return self._run(job, begin="BEGIN", action="read")

    def write[Result](self, job: Callable[[sqlite3.Connection], Result]) -> Result:
        """Runs a job whose changes all reach the disk, or none of them. It may be run again."""
        return self._run(job, begin="BEGIN IMMEDIATE", action="written")

    def _run[Result](
        self, job: Callable[[sqlite3.Connection], Result], *, begin: str, action: str
    ) -> Result:
        spells = 0
        while True:
            try:
                with self._turn, contextlib.closing(self._connect()) as connection:
                    connection.execute(begin)
                    result = job(connection)
                    connection.execute("COMMIT")
                    return result
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # Without the extended part.
                if code in _DAMAGE:
                    raise ValueError(f"{self.path} is damaged, or not ours: {error}.") from error
                if code != sqlite3.SQLITE_BUSY:
                    raise OSError(f"{self.path} could not be {action}: {error}.") from error
            spells += 1
            if spells == _SPELLS_BEFORE_WARNING:
                _LOG.warning("Waiting for another process, which has locked %s.", self.path)

    def _connect(self) -> sqlite3.Connection:
        # With `mode=rw`, a file that was deleted is an error, and is not replaced by an empty one.
        address = f"{self.path.as_uri()}?mode=rw"
        return sqlite3.connect(address, uri=True, timeout=_SPELL_SECONDS, isolation_level=None)
