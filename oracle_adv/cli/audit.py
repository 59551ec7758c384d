"""`oracle-adv audit`: an audit, its report and the gate."""

import contextlib
import sys
from pathlib import Path
from typing import Literal

from rich.console import Console

from ..auditing import driver as auditing
from ..auditing.abstract import FILES
from ..core.output_errors import Choice, Choices
from ..report.wording import verdict_sentence
from .budget import Budget
from .imports import import_object, is_import, load_array, model_from, oracle_from
from .messages import IGNORE_OUTPUTS, Switch, spelled_as
from .options import Data, Solver, check_count_option, devices_from, keys_from
from .results import claim_out
from .solves import Keeping

GATE_FAILED = 3


def audit(
    model: list[str],
    solver: Solver,
    data: Data,
    budget: Budget,
    keeping: Keeping,
    out: Path | None = None,
    names: list[str] | None = None,
    like: str | None = None,
    add_channel: bool = False,
    reference: str | None = None,
    max_error: float | None = None,
    horizon: int | None = None,
    feedback: Literal["window", "channels"] | None = None,
    measure: list[str] | None = None,
    output_mask: str | None = None,
    output_weights: str | None = None,
    suites: list[str] | None = None,
    attacked: int = 32,
    steps: int | None = None,
    solves_per_input: int = 256,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    skip_check: bool = False,
    seed: int = 0,
    devices: int | None = None,
    overwrite: bool = False,
) -> None:
    """Find where one or more models and the oracle disagree, and report it. It can resume.

    Args:
        model: Saved files, or module:name for JAX callables or PyTorch modules.
        solver: The oracle.
        data: The inputs.
        budget: How far an input may move. A benchmark has its own budget.
        keeping: What happens to the solves of an ExternalOracle.
        out: A folder for report.html, audit.json, worst.npz and, of a table, worst.csv.
        names: What to call the models.
        like: module:name of a model with the same structure, for files of your own classes.
        add_channel: Give PyTorch modules a channel axis that the inputs lack.
        reference: module:name of a more accurate oracle, to measure the solver's own error.
        max_error: The largest error that passes (0.05 is five percent). The command then exits
            with status 0 on a pass, and with 3 if the model fails or the audit is undecided.
        horizon: For a model that is applied to its own output, the steps to roll it out for.
        feedback: With --horizon, what axis 0 of a state holds if that is larger than an output: a
            window of the latest frames, or the output's channels and then constant ones.
        measure: spread, relative, absolute, or module:name of a function; or OUTPUT=MEASURE for
            single outputs. By default each output's RMS error is divided by its spread.
        output_mask: A .npy file or module:name, which is true for the entries that count.
        output_weights: A .npy file or module:name, with the weight of each entry of an output.
        suites: A benchmark's shifted suites to measure, such as paper and broad.
        attacked: How many of the most promising inputs to attack in full. All are screened.
        steps: The number of steps of each attack that follows gradients.
        solves_per_input: The most solves at each attacked input, where there is no gradient.
        max_seconds: A limit on the time.
        max_solves: A limit on the solver calls.
        skip_check: Do not test the derivatives of the oracle and the models first.
        seed: For the attacks, and for inputs that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier audit in that folder.
    """
    chosen_devices = devices_from(devices)
    keys = keys_from(seed)
    check_count_option("--attacked", attacked)
    specs = _name_models(model, names)
    oracle = solver.build()
    reference_oracle = None if reference is None else oracle_from(reference)
    models = {name: model_from(spec, like, add_channel) for name, spec in specs.items()}
    dataset = data.load(solver, keys.test, split="test")
    constraint = budget.build(solver, dataset.inputs, box=data.box, categories=dataset.categories)
    shifted_suites = {
        name: solver.benchmark(instead_of="a benchmark for --suites").suite(name, 8)
        for name in suites or ()
    }

    spelling = spelled_as(
        outputs=IGNORE_OUTPUTS,
        drop_endpoint="--drop-endpoint",
        constraint="--radius",
        samples="--attacked",
        steps="--steps",
        solves_per_input="--solves-per-input",
        max_error="--max-error",
        horizon="--horizon",
        feedback="--feedback",
        every="--every",
        suites="--suites",
        measure="--measure",
        output_mask="--output-mask",
        output_weights="--output-weights",
        max_seconds="--max-seconds",
        max_solves="--max-solves",
        reference="--reference",
        check=Switch("--skip-check", False),
        add_channel=Switch("--add-channel", True),
    )
    claim = contextlib.nullcontext() if out is None else claim_out(out, FILES, overwrite)
    keeping_solves = keeping.until_finished(
        [oracle, reference_oracle],
        None if out is None else out / ".audit-solves",
        overwrite=overwrite,
        is_essential=False,  # The figures are worth having even if the disk is full.
    )
    with claim as files, keeping_solves as kept, spelling:
        report = auditing.audit(
            models,
            oracle,
            dataset.inputs,
            constraint,
            max_error=max_error,
            horizon=horizon,
            feedback=feedback,
            measure=_measure_from(measure),
            output_mask=load_array(output_mask),
            output_weights=load_array(output_weights),
            output_name=data.output_name,
            key=keys.search,
            outputs=dataset.outputs,
            categories=dataset.categories,
            suites=shifted_suites,
            samples=attacked,
            steps=steps,
            solves_per_input=solves_per_input,
            max_seconds=max_seconds,
            max_solves=max_solves,
            reference=reference_oracle,
            check=not skip_check,
            devices=chosen_devices,
        )
        try:  # Saving comes first, so that a closed pipe loses nothing.
            if files is not None:
                with files.writing() as staged:
                    report.write_files(staged)
        finally:
            Console().print(report)
        if files is not None:
            kept.saved = report.solved
    if out is not None:
        print(f"See {out / 'report.html'}")
    if max_error is not None and report.verdict != "pass":
        print(f"oracle-adv: {verdict_sentence(report.figures)}", file=sys.stderr)
        sys.exit(GATE_FAILED)


def _name_models(specs: list[str], names: list[str] | None) -> dict[str, str]:
    """Each `--model` under its name. That is its file's or its variable's, if those all differ."""
    if names is None:
        short = [spec.rpartition(":")[2] if is_import(spec) else Path(spec).stem for spec in specs]
        names = short if len(set(short)) == len(specs) else specs
    if not len(set(names)) == len(names) == len(specs):
        raise ValueError(f"The {len(specs)} models need as many different --names.")
    return dict(zip(names, specs, strict=True))


def _measure_from(words: list[str] | None) -> Choices:
    """`--measure` as the library takes it: one for all outputs, a list, or a mapping by name."""

    def choice(word: str) -> Choice:
        return import_object(word) if is_import(word) else word

    if not words:
        return None
    pairs = [word.rpartition("=") for word in words]
    if all(name for name, _, _ in pairs):
        return {name: choice(word) for name, _, word in pairs}
    if any(name for name, _, _ in pairs):
        raise ValueError("--measure takes either OUTPUT=MEASURE for each entry, or for none.")
    return choice(words[0]) if len(words) == 1 else list(map(choice, words))
