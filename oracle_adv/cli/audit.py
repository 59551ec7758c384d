"""`oracle-adv audit`: an audit, its report and the gate."""

import sys
from pathlib import Path

from rich.console import Console

from ..auditing import driver as auditing
from ..auditing import result
from ..core.arguments import check_positive
from ..report.wording import percent
from .budget import Budget
from .imports import is_import, model_from, oracle_from
from .messages import IGNORE_OUTPUTS, OVERWRITE, Switch, spelled_as
from .options import Data, Solver, check_count_option, claim_files, devices_from, keys_from

GATE_FAILED = 3


def audit(
    model: list[str],
    solver: Solver,
    data: Data,
    budget: Budget,
    out: Path | None = None,
    names: list[str] | None = None,
    like: str | None = None,
    add_channel: bool = False,
    reference: str | None = None,
    max_error: float | None = None,
    suites: list[str] | None = None,
    attacked: int = 32,
    steps: int | None = None,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    skip_check: bool = False,
    seed: int = 0,
    devices: int | None = None,
    overwrite: bool = False,
) -> None:
    """Find where one or more models and the oracle disagree, and report it.

    Args:
        model: Saved files, or module:name for JAX callables or PyTorch modules.
        solver: The oracle.
        data: The inputs.
        budget: How far an input may move. A benchmark has its own budget.
        out: A folder for report.html, audit.json and worst.npz.
        names: What to call the models.
        like: module:name of a model with the same structure, for files of your own classes.
        add_channel: Give PyTorch modules a channel axis that the inputs lack.
        reference: module:name of a more accurate oracle, to measure the solver's own error.
        max_error: Exit with status 3 if any clean or attacked relative error is larger (0.05 is
            five percent), or if one could not be measured.
        suites: A benchmark's shifted suites to measure, such as paper and broad.
        attacked: The most inputs to attack.
        steps: The number of steps of each attack.
        max_seconds: A limit on the time.
        max_solves: A limit on the solver calls.
        skip_check: Do not test the oracle's derivatives first.
        seed: For the attacks, and for inputs that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier audit in that folder.
    """
    chosen_devices = devices_from(devices)
    keys = keys_from(seed)
    check_count_option("--attacked", attacked)
    if max_error is not None:
        with spelled_as(max_error="--max-error"):
            check_positive("max_error", max_error, or_zero=True)
    specs = _name_models(model, names)
    oracle = solver.build()
    models = {name: model_from(spec, like, add_channel) for name, spec in specs.items()}
    dataset = data.load(solver, keys.test, split="test")
    constraint = budget.build(solver, dataset.inputs)
    if out is not None:
        claim_files(out, result.FILES, overwrite)
    shifted_suites = {
        name: solver.benchmark(instead_of="a benchmark for --suites").suite(name, 8)
        for name in suites or ()
    }

    with spelled_as(
        outputs=IGNORE_OUTPUTS,
        drop_endpoint="--drop-endpoint",
        samples="--attacked",
        steps="--steps",
        max_seconds="--max-seconds",
        max_solves="--max-solves",
        reference="--reference",
        check=Switch("--skip-check", False),
        add_channel=Switch("--add-channel", True),
        overwrite=OVERWRITE,
    ):
        report = auditing.audit(
            models,
            oracle,
            dataset.inputs,
            constraint,
            key=keys.search,
            outputs=dataset.outputs,
            suites=shifted_suites,
            samples=attacked,
            steps=steps,
            max_seconds=max_seconds,
            max_solves=max_solves,
            reference=None if reference is None else oracle_from(reference),
            check=not skip_check,
            devices=chosen_devices,
        )
        if out is not None:  # Before printing, so that a closed pipe loses nothing.
            report.save(out, overwrite=overwrite)
    Console().print(report)
    if out is not None:
        print(f"See {out / 'report.html'}")
    if max_error is not None:
        _gate(report.worst_error, max_error)


def _name_models(specs: list[str], names: list[str] | None) -> dict[str, str]:
    """Each `--model` under its name. That is its file's or its variable's, if those all differ."""
    if names is None:
        short = [spec.rpartition(":")[2] if is_import(spec) else Path(spec).stem for spec in specs]
        names = short if len(set(short)) == len(specs) else specs
    if not len(set(names)) == len(names) == len(specs):
        raise ValueError(f"The {len(specs)} models need as many different --names.")
    return dict(zip(names, specs, strict=True))


def _gate(worst_error: float, limit: float) -> None:
    """Exits unless the error is within the limit. An unknown error is NaN, which never is."""
    if worst_error <= limit:
        return
    message = f"the worst error is {percent(worst_error)}, and the limit is {percent(limit)}."
    print(f"oracle-adv: {message}", file=sys.stderr)
    sys.exit(GATE_FAILED)
