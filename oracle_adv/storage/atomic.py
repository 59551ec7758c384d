"""Writing files so that nothing is lost, and a crash never leaves half of one."""

import contextlib
import glob
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Opens a hidden file for writing, which replaces `path` in one step when the block ends.

    If the block raises, `path` stays as it was, and an `OSError` names it. Its folder is made if
    needed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        # A full disk names no file, and the hidden one would mean nothing to the user.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces the file in one step, making its folder if needed."""
    with open_atomically(path) as file:
        file.write(content)


def remove_partial(path: Path) -> None:
    """Deletes what writes of this file left behind when their process was killed."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        partial.unlink(missing_ok=True)


def write_json(path: Path, record: Any) -> None:
    """Writes strict JSON, in which a number that is not finite is `null`."""
    # The encoder has no hook for NaN and infinity, but the decoder has one.
    strict = json.loads(json.dumps(record), parse_constant=lambda _: None)
    write_atomically(path, json.dumps(strict, indent=1).encode())
