"""The `oracle-adv` command."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

import tyro

from .audit import audit
from .cache import compilation_cache
from .generate import generate
from .interrupts import exit_interrupted, exit_soon_after_ctrl_c
from .messages import one_line
from .propose import propose
from .run import run
from .train import train


def main(args: Sequence[str] | None = None) -> None:
    """Runs a command. A mistake ends it with one line and status 1."""
    if args is None:
        # The process is ours. Its modules and traces live to its end, and Python would spend a
        # second on looking for garbage among them: now and then, and again at the exit.
        gc.freeze()
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        # JAX would claim three quarters of a GPU's memory, which a PyTorch model may need.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        exit_soon_after_ctrl_c()

    # As a decorator, the cache is opened only once the arguments are parsed.
    commands = {
        command.__name__: compilation_cache()(command)
        for command in (run, generate, audit, train, propose)
    }
    try:
        tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="oracle-adv",
            description="Find where a learned surrogate and its solver disagree.",
            args=args,
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
        )
    except Exception as error:  # Users' own models and solvers may raise anything.
        sys.exit(f"oracle-adv: {one_line(error)}")
    except KeyboardInterrupt:
        exit_interrupted()
