"""The code that runs beside a user's solver, which may be in another process or on another machine.

Other processes get these functions by value. So this file imports nothing of ours: a worker need
not have the library installed, and does not spend seconds on importing JAX.
"""

import contextlib
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import psutil

# The output, the state, and `None` or the error's description and traceback. It is a plain tuple,
# since a class of ours would not be known where it is unpickled.
Attempt = tuple[Any, Any, tuple[str, str] | None]

_PROGRAM_ERRORS = (subprocess.CalledProcessError, subprocess.TimeoutExpired)
_PAUSE = 0.2  # Seconds between the guard's looks at its parent.


def attempt(functions: dict[str, Any], name: str, arguments: tuple) -> Attempt:
    """Calls one of the user's functions. Only `record` gives a state."""
    returns_state = name == "record" or (name == "forward" and functions["forward"] is None)
    try:
        result = functions["record" if returns_state else name](*arguments)
    except (Exception, SystemExit) as error:
        return failure(error)
    if not returns_state:
        return result, None, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        return failure(TypeError("With `has_state=True` it must return `(output, state)`."))
    return result[0], result[1] if name == "record" else None, None


def failure(error: BaseException) -> Attempt:
    """An error as text, with the user's line that raised it and what their program printed."""
    printed = error.stderr if isinstance(error, _PROGRAM_ERRORS) else None
    if isinstance(printed, bytes):
        printed = printed.decode(errors="replace")
    is_exit = isinstance(error, SystemExit)
    text = f"The solver called `sys.exit({error.code!r})`." if is_exit else str(error)

    frames = traceback.extract_tb(error.__traceback__)[1:]  # The first is ours.
    where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    description = f"{type(error).__name__}: {text}{where} {(printed or '')[-500:]}".strip()
    return None, None, (description, "".join(traceback.format_exception(error)))


def pack(result: Attempt) -> bytes:
    """A result as bytes, or a failure if it cannot be pickled."""
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        cause = f"Its output, or its state, cannot be pickled and sent back: {error}"
        return cloudpickle.dumps(failure(TypeError(cause)))


def run_on_cluster(pickled_functions: bytes, name: str, arguments: tuple) -> bytes:
    """One job of an executor whose workers are other processes."""
    return pack(attempt(cloudpickle.loads(pickled_functions), name, arguments))


def serve(connection: Any) -> None:
    """The life of a worker process: it makes one call after another, until the connection closes.

    Each call has two replies. The first says that the functions are loaded, or why they are not,
    and starts the clock of the timeout. States stay here, since they need not be picklable.
    """
    leave_session()
    functions: dict[str, Any] = {}
    states: dict[int | None, Any] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = connection.recv_bytes()
            try:
                pickled_functions, released, name, arguments, token = cloudpickle.loads(message)
                if pickled_functions is not None:
                    functions = cloudpickle.loads(pickled_functions)
            except Exception as error:
                connection.send_bytes(pack(failure(error)))
                continue
            connection.send_bytes(pack((None, None, None)))

            for old_token in released:
                states.pop(old_token, None)
            if token is not None and name != "record":
                arguments = (*arguments, states[token])
            output, state, error = attempt(functions, name, arguments)
            if name == "record":
                states[token] = state
            sys.stdout.flush()
            connection.send_bytes(pack((output, None, error)))


def guard(connection: Any, parent: int) -> None:
    """The life of the process that ends the workers if their parent is killed.

    A worker cannot watch for that itself, since its solver may never give Python a turn.
    """
    leave_session()
    workers: list[int] = []
    with contextlib.suppress(EOFError, ConnectionError):
        while psutil.pid_exists(parent) or connection.poll():
            if connection.poll(_PAUSE):
                workers = connection.recv()
    kill_workers(workers)


def leave_session() -> None:
    """Starts a session, which marks all that descends from here, and which Ctrl-C cannot reach."""
    if os.name == "posix":
        os.setsid()


def kill_workers(pids: list[int]) -> None:
    """Kills workers with the programs that they started, also those that have lost their parent."""
    members = set(pids)
    if os.name == "posix":
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if os.getsid(pid) in pids:
                    members.add(pid)
    kill_trees(members)


def kill_trees(pids: set[int]) -> None:
    """Kills these processes and their descendants. All are paused first, so none starts another."""
    doomed = []
    while pids:
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                doomed.append(psutil.Process(pid))
                doomed[-1].suspend()
        parents = {process.pid for process in doomed}
        everyone = psutil.process_iter(["ppid"])
        pids = {other.pid for other in everyone if other.info["ppid"] in parents} - parents
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()


class ByValue:
    """Pickles as the given object does under cloudpickle, whatever pickler is used."""

    def __init__(self, value: Any):
        self.value = value

    def __reduce__(self) -> tuple[Callable, tuple[bytes]]:
        return cloudpickle.loads, (cloudpickle.dumps(self.value),)


cloudpickle.register_pickle_by_value(sys.modules[__name__])
