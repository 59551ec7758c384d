"""An audit's figures in plain sentences."""

import functools

import jax
from jaxtyping import PyTree

from ..attacks.gradients import GradientKind
from ..core.integers import is_integer
from ..core.output_errors import Against
from .figures import Figures
from .findings import Ending
from .numbers import error_text, number, percent

_MOST_NAMES = 6  # Outputs that one sentence lists by name.
_MEANINGS = {
    Against.SPREAD: "the RMS error over the spread (the standard deviation) of the clean targets",
    Against.SIZE: "the RMS error over the size of the clean targets, which have no spread",
    Against.SIBLING: "the RMS error over the smallest spread in the same array, since the clean "
    "targets are all zero",
    Against.RELATIVE: "the RMS error over that of the solver's own value at the same input",
    Against.ABSOLUTE: "the RMS error itself",
    Against.FUNCTION: "the value of your function",
}
_ENDINGS = {
    Ending.FAULT: "The search stopped as soon as the model failed, so larger errors are likely.",
    Ending.LEVELLED_OFF: "The search had levelled off after {rounds} solves at an input.",
    Ending.STILL_RISING: "The search had not levelled off after {rounds} solves at an input.",
}


def verdict_sentence(figures: Figures) -> str:
    """The verdict and its reasons."""
    return " ".join([f"{figures['verdict'].capitalize()}.", *figures["reasons"]])


def finding(
    name: str, figures: Figures, *, discrete: bool, is_design_space: bool, is_share: bool
) -> str:
    """What the audit found for one model, from that model's figures."""
    show = functools.partial(error_text, is_share=is_share)
    clean = figures["clean"]
    attacked = figures["attacked"]
    subject = "the error" if name == "model" else f"the error of {name}"
    if attacked["failed"] == attacked["count"]:
        return (
            f"Every attack failed ({attacked['failures']}), so {subject} under attack is unknown. "
            f"On the clean inputs it is {show(clean['mean'])}."
        )
    before, after, worst = (show(attacked[key]) for key in ("mean_before", "mean", "worst"))
    if before == after:
        effect = f"leaves {subject} at {after} on average, and at {worst} at worst"
    else:
        effect = f"raises {subject} from {before} to {after} on average, and to {worst} at worst"
    cause = "A search of the design space" if is_design_space else _cause(attacked, discrete)
    sentences = [f"{cause} {effect}."]
    if figures["search"]["rounds"] == 1 and figures["search"]["ending"] != Ending.LAST_STEP:
        sentences = [
            f"With no change of the input, {subject} is {after} on average, and {worst} at worst."
        ]
    if any(case["overflows"] for case in figures["worst_cases"]):
        output = "The model's output" if name == "model" else f"The output of {name}"
        overflow = f"{output} is not finite at its worst cases, which these figures leave out."
        sentences.insert(0, overflow)
    solver = figures.get("solver_error")
    if solver is not None and solver["failed"] < solver["count"]:
        doubt = "" if solver["trusted"] else ", so part of that gap may be the solver's"
        sentences.append(f"The solver's own error there is {show(solver['worst'])}{doubt}.")
    if clean["failed"]:
        sentences.append(f"{_failures(clean, 'clean inputs')}.")
    if attacked["failed"]:
        sentences.append(f"{_failures(attacked, 'attacks')}.")
    return " ".join(sentences)


def definitions(figures: Figures) -> list[str]:
    """What an audit's words and numbers mean."""
    first = next(iter(figures["models"].values()))
    lines = [figures["allowed"], _define_error(first["outputs"])]
    if (
        not figures["discrete"]
        and not figures["is_design_space"]
        and first["attacked"]["input_change"] > 0
    ):
        lines.append(
            f"A change of {percent(first['attacked']['input_change'])} means that the 2-norm of "
            "the change is that share of the 2-norm of the input, on average. Of several input "
            "arrays, the one that moves most counts."
        )
    lines.append(
        "Relative L2 is the 2-norm of the error of all outputs together, over that of the solver's "
        "output at the clean input. Brackets hold the 95% confidence interval of a mean."
    )
    if "jacobian_error" in first or "spectral_norm" in first:
        lines.append(_define_metrics(figures["metric_units"]))
    return lines


def describe_integers(inputs: PyTree) -> list[str]:
    """A sentence on the integer and boolean arrays of an input, which no search changes."""
    names = [
        f"x{jax.tree_util.keystr(path)}"
        for path, leaf in jax.tree.leaves_with_path(inputs)
        if is_integer(leaf)
    ]
    if not names:
        return []
    return [
        f"Arrays of integers stay fixed, so the search left out {_some_of(names)}. To search a "
        "quantity, give it as floats."
    ]


def notes(figures: Figures) -> list[str]:
    """What a reader must know to read a whole audit's figures rightly."""
    models = figures["models"]
    lines = ["An attack gives a lower bound: the true worst case may be larger.", _search(figures)]
    for name, model in models.items():
        if ending := _ENDINGS.get(model["search"]["ending"]):
            lines.append(f"{name}: {ending.format_map(model['search'])}")
        for part in ("clean", "attacked"):
            if model[part]["failed"]:
                failures = _failures(model[part], f"{part} samples")
                lines.append(f"{name}: {failures}, and are left out of the means.")
        worst = next((case["plausibility"] for case in model["worst_cases"]), None)
        if worst is not None and not worst["plausible"] and not figures["is_design_space"]:
            lines.append(
                f"{name}: The worst case is unlike your inputs. {worst['summary']} If it cannot "
                "occur, choose a constraint that rules it out."
            )
        if model["derivative_note"]:
            lines.append(f"{name}: {model['derivative_note']}")
    cases = [case for model in models.values() for case in model["worst_cases"]]
    if not any(case["plausibility"] for case in cases):
        lines.append("There are too few distinct inputs to tell if the worst cases are plausible.")
    kinds = {GradientKind(model["attacked"]["gradient"]) for model in models.values()}
    inexact = sorted(kinds - {GradientKind.EXACT, GradientKind.LEARNED})
    if inexact:
        lines.append(f"The search had {' and '.join(inexact)} gradients. Exact ones may find more.")
    if figures["solver_noise"]:
        noise = percent(figures["solver_noise"])
        lines.append(f"The solver's outputs have noise of {noise}.")
    if not any("solver_error" in model for model in models.values()):
        lines.append(
            "The solver's own error was not measured. That takes a more accurate `reference`."
        )
    if figures["skipped"]:
        lines.append(f"Left out to keep within the limit: {'; '.join(figures['skipped'])}.")
    return lines


def _search(figures: Figures) -> str:
    """Which search was used, and what it cost."""
    search = figures["search"]
    cost = f"It took {search['solves']:,} of the audit's {figures['num_solves']:,} solves."
    if search["method"] == "guided":
        return f"The search had no gradient, so a stand-in for the solver guided it. {cost}"
    return f"The search followed gradients. {cost}"


def _define_error(outputs: list[Figures]) -> str:
    names_by_kind: dict[Against, list[str]] = {}
    for output in outputs:
        names_by_kind.setdefault(Against(output["measure"]), []).append(output["name"])
    if len(names_by_kind) == 1:
        (kind,) = names_by_kind
        if len(outputs) == 1 or kind is Against.FUNCTION:
            return f"The error is {_MEANINGS[kind]}."
        return f"The error is that of the worst output. For each, it is {_MEANINGS[kind]}."
    sentences = [
        f"For {_some_of(names)} it is {_MEANINGS[kind]}." for kind, names in names_by_kind.items()
    ]
    return " ".join(["The error is that of the worst output.", *sentences])


def _some_of(names: list[str]) -> str:
    others = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + others


def _define_metrics(units: dict[str, float]) -> str:
    """`units` holds, for each quantity of an input, the change that the metrics count as 1."""
    sentence = (
        "The spectral norm is in units of the output for each unit of the input, both as 2-norms. "
        "The Jacobian-error norm is in the output's units squared for each unit of the input."
    )
    if set(units.values()) <= {0, 1}:
        return sentence
    steps = [f"{number(unit)} in {name}" for name, unit in units.items() if unit]
    return f"{sentence} One unit of the input is a change of {_some_of(steps)}."


def _cause(attacked: Figures, discrete: bool) -> str:
    if attacked["input_change"] == 0:
        return "A change within the budget"
    change = percent(attacked["input_change"])
    return f"Flipping {change} of the input" if discrete else f"A change of {change} in the input"


def _failures(errors: Figures, samples: str) -> str:
    return f"{errors['failed']} of {errors['count']} {samples} failed ({errors['failures']})"
