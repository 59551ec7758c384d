"""The `oracle-adv` command."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import tyro
from rich.console import Console

from .checks import check_count
from .problems.burgers import burgers_problem
from .problems.darcy import darcy_problem
from .problems.navier_stokes import navier_stokes_problem
from .problems.problem import Size
from .report.experiment import FILES, results_table, run_experiment

_PROBLEMS = {
    "burgers": burgers_problem,
    "darcy": darcy_problem,
    "navier-stokes": navier_stokes_problem,
}


def run(
    problem: Literal["burgers", "darcy", "navier-stokes"],
    /,
    out: Path,
    size: Size = "reduced",
    seed: int = 0,
    samples: int | None = None,
    epochs: int | None = None,
    hardening_epochs: int | None = None,
    overwrite: bool = False,
) -> None:
    """Train an FNO on a benchmark problem, attack it, harden it, and attack it again.

    Args:
        problem: The equation.
        out: The folder for both models, the figures and a picture of the worst case.
        size: The reduced size takes minutes on two cores. The paper's has its grid and data.
        seed: For the data, the weights and the attacks.
        samples: Training inputs, instead of the size's own number.
        epochs: Of clean training, instead of the size's own number.
        hardening_epochs: Of adversarial training, instead of the size's own number.
        overwrite: Replace the results of an earlier run in that folder.
    """
    changes = {}
    for option, field, value in (
        ("--samples", "num_train", samples),
        ("--epochs", "base_epochs", epochs),
        ("--hardening-epochs", "hardening_epochs", hardening_epochs),
    ):
        if value is not None:
            check_count(option, value)
            changes[field] = value
    bundle = dataclasses.replace(_PROBLEMS[problem](size), **changes)
    try:
        results = run_experiment(bundle, out, seed=seed, overwrite=overwrite)
    except FileExistsError as error:
        raise FileExistsError(f"{str(error).removesuffix('.')} with --overwrite.") from error
    Console().print(results_table(results))
    print(f"Saved {', '.join(FILES)} in {out}, after {results['seconds']:.0f} s.")


def main(args: Sequence[str] | None = None) -> None:
    """Runs a command. Mistakes end it with one line and status 1."""
    try:
        tyro.extras.subcommand_cli_from_dict(
            {"run": run},
            prog="oracle-adv",
            description="Find where a learned surrogate and its solver disagree.",
            args=args,
        )
    except (OSError, ValueError, RuntimeError, FloatingPointError) as error:
        sys.exit(f"oracle-adv: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
