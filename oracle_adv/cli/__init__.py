"""The `oracle-adv` command."""

import sys
from collections.abc import Sequence

import tyro

from . import commands
from .options import as_flags


def main(args: Sequence[str] | None = None) -> None:
    """Runs a command. Mistakes end it with one line and status 1."""
    try:
        tyro.extras.subcommand_cli_from_dict(
            {name: getattr(commands, name) for name in ("run", "generate", "audit", "train")},
            prog="oracle-adv",
            description="Find where a learned surrogate and its solver disagree.",
            args=args,
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
        )
    except Exception as error:  # Users' own models and solvers may raise anything.
        sys.exit(f"oracle-adv: {as_flags(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
