"""An audit as one HTML page, with its pictures inside it."""

import base64
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..attacks.result import AttackResult
from ..core import integers, trees
from ..metrics.sweep import BudgetSweep
from .curves import plot_attack_progress, plot_budget, plot_metrics, plot_spectra, plot_training
from .figures import Figures, Subject
from .findings import ModelAudit
from .numbers import error_text
from .plotting import Figure, as_png
from .tables import case_tables, output_tables, summary_table
from .views import MAX_CHANNELS
from .wording import definitions, notes, verdict_sentence
from .worst import every_field_figures, worst_cases_figure

_CSS_PIXELS_PER_INCH = 96
_MIN_SPECTRUM_POINTS = 16  # A shorter last axis is more likely a list of parameters than a grid.


class Picture(NamedTuple):
    """One figure of the page, with its heading and the text under that."""

    title: str
    caption: str
    figure: Figure

    @property
    def width(self) -> int:
        """Its width on the page, in CSS pixels."""
        return round(_CSS_PIXELS_PER_INCH * self.figure.get_figwidth())

    @property
    def source(self) -> str:
        """The picture as a URL that holds its PNG file."""
        return f"data:image/png;base64,{base64.b64encode(as_png(self.figure)).decode()}"


def render_page(figures: Figures, pictures: list[Picture], *, standalone: bool) -> str:
    """The HTML of a whole page if `standalone`, and otherwise the part for a notebook."""
    return render_template(
        "audit.html",
        figures,
        standalone=standalone,
        summary=summary_table(figures),
        tables=[*output_tables(figures), *case_tables(figures)],
        notes=notes(figures),
        definitions=definitions(figures),
        pictures=pictures,
    )


def render_template(name: str, figures: Figures, **parts: Any) -> str:
    """Fills a template with an audit's figures and its verdict, and with the other parts given."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("oracle_adv.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["error"] = functools.partial(
        error_text, is_share=figures["errors_are_shares"]
    )
    template = environment.get_template(name)
    return template.render(figures=figures, verdict=verdict_sentence(figures), **parts)


def make_pictures(models: Mapping[str, ModelAudit], subject: Subject) -> list[Picture]:
    """Every picture that the results allow, in the order of the page."""
    pictures: list[Picture | None] = []
    if any(found.worst.ok.any() for found in models.values()):
        figure = worst_cases_figure(models, subject, count=2 if len(models) < 3 else 1)
        pictures.append(Picture("The worst cases", "Each column has one scale.", figure))
        for title, figure in every_field_figures(models, subject).items():
            pictures.append(Picture(title, "Each row has its own scale.", figure))

    attacks = {name: found.attack for name, found in models.items()}
    sweeps = {name: found.measured_sweep for name, found in models.items()}
    if any(result.ok.any() for result in attacks.values()):
        measured_attacks = {name: sweep.results[-1] for name, sweep in sweeps.items()}
        pictures += [
            _budget_picture(sweeps),
            Picture(
                title="Attack progress",
                caption="The mean, and the middle 80% of the attacked samples. A curve that still "
                "rises at its end asks for a longer search.",
                figure=plot_attack_progress(measured_attacks, unit="the audit's measure"),
            ),
            _spectrum_picture(
                trees.take(subject.inputs, subject.attacked), attacks, subject.grid_axes or None
            ),
            _metrics_picture(models, attacks),
        ]
    return [picture for picture in (*pictures, _training_picture(models)) if picture is not None]


def _budget_picture(sweeps: Mapping[str, BudgetSweep]) -> Picture | None:
    if all(len(sweep.radii) == 1 for sweep in sweeps.values()):
        return None
    return Picture(
        title="Error against budget",
        caption="The fitted exponent is 1 where the clean error merely grows, and 2 or more where "
        "the attack finds errors of a new kind.",
        figure=plot_budget(sweeps, unit="the audit's measure"),
    )


def _spectrum_picture(
    xs: PyTree[np.ndarray], attacks: Mapping[str, AttackResult], num_dims: int | None
) -> Picture | None:
    """`None` unless the inputs' largest leaf looks like a field, and an attack has moved it."""
    fields = _largest_leaf(xs)
    shape = fields.shape[1:]
    moved = any((_largest_leaf(result.inputs) != fields).any() for result in attacks.values())
    if not moved or not shape or shape[-1] < _MIN_SPECTRUM_POINTS:
        return None
    if num_dims is None:
        num_dims = len([size for size in shape[-3:] if size > MAX_CHANNELS])
    return Picture(
        title="The perturbation's spectrum",
        caption="Power in modes that the inputs lack shows faults that the data could not reveal.",
        figure=plot_spectra(xs, attacks, num_dims=num_dims),
    )


def _largest_leaf(batch: PyTree[np.ndarray]) -> np.ndarray:
    return max(integers.other_leaves(batch), key=np.size)


def _metrics_picture(
    models: Mapping[str, ModelAudit], attacks: Mapping[str, AttackResult]
) -> Picture | None:
    metrics: dict[str, dict[str, ArrayLike]] = {}
    for name, found in models.items():
        if found.jacobian_error is not None:
            metrics.setdefault("Jacobian-error norm", {})[name] = found.jacobian_error.value
        if found.spectral_norm is not None:
            metrics.setdefault("spectral norm", {})[name] = found.spectral_norm.value
    if not metrics:
        return None
    return Picture(
        title="Local metrics against attack gain",
        caption="One point for each sample. A metric that tracks the gain can stand in for an "
        "attack on new inputs. Here errors are 2-norms in the output's units.",
        figure=plot_metrics(attacks, metrics),
    )


def _training_picture(models: Mapping[str, ModelAudit]) -> Picture | None:
    histories = {name: found.training for name, found in models.items() if found.training}
    if not histories:
        return None
    return Picture(
        title="Training",
        caption="Each run's loss is on its own pairs, and attacked pairs are harder than clean "
        "ones.",
        figure=plot_training(histories),
    )
