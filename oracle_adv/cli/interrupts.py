"""Ending the process promptly after Ctrl-C, whatever it is waiting for.

Python raises `KeyboardInterrupt` only between its own instructions, so not during a compilation or
a solver's long call into C. It also waits at its exit for the threads of a user's executor. All our
files are safe against a kill at any moment, so neither is worth waiting for.
"""

import atexit
import contextlib
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

import psutil
from rich.console import Console

from ..external.remote import kill_trees

INTERRUPTED = 130
_GRACE_SECONDS = 2
_is_exiting = threading.Event()


def exit_soon_after_ctrl_c() -> None:
    """Kills this process and its programs, unless it is exiting within two seconds of Ctrl-C."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    # The system's handler writes each signal's number here at once, even while Python is busy.
    signal.set_wakeup_fd(writer.detach())
    if os.name == "posix":
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_watch, args=(reader,), daemon=True).start()


def exit_interrupted() -> NoReturn:
    """Exits with status 130. Handlers at the exit, which may cancel a cluster's jobs, have time."""
    # It runs once the threads have ended, and before the handlers that were registered earlier.
    atexit.register(_is_exiting.set)
    sys.exit(INTERRUPTED)


def _watch(reader: socket.socket) -> None:
    while signal.SIGINT not in reader.recv(64):
        pass
    if _is_exiting.wait(_GRACE_SECONDS):
        return
    kill_trees({child.pid for child in psutil.Process().children()})
    with contextlib.suppress(OSError):
        Console(file=sys.__stderr__).show_cursor()  # A progress bar hides it.
    os._exit(INTERRUPTED)
