"""An audit as one HTML page, with its pictures inside it."""

import base64
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax

from ..core import trees
from .cases import plot_worst_cases
from .curves import plot_attack_progress, plot_budget, plot_metrics, plot_spectra, plot_training
from .findings import percent
from .plotting import Figure
from .tables import notes, summary_rows

if TYPE_CHECKING:
    from ..auditing.result import Audit

_DPI = 130


class _Picture(NamedTuple):
    title: str
    caption: str
    figure: Figure

    @property
    def width(self) -> int:
        return round(96 * self.figure.get_figwidth())

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(as_png(self.figure)).decode()}"


def as_png(figure: Figure) -> bytes:
    """A figure as the bytes of a PNG file."""
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=_DPI)
    return content.getvalue()


def render(audit: "Audit", *, standalone: bool) -> str:
    """The whole page, or the part of it that goes into a notebook."""
    import jinja2

    loader = jinja2.PackageLoader("oracle_adv.report", "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = percent
    return environment.get_template("audit.html").render(
        standalone=standalone,
        figures=audit.figures,
        rows=list(summary_rows(audit.figures)),
        notes=list(notes(audit.figures)),
        pictures=list(_pictures(audit)),
    )


def _pictures(audit: "Audit") -> Iterator[_Picture]:
    models, xs = audit.models, trees.take(audit.inputs, audit.attacked)
    attacks = {name: found.attack for name, found in models.items()}
    if any(result.ok.any() for result in attacks.values()):
        yield _Picture(
            "The worst cases",
            "Each column has one scale.",
            plot_worst_cases(xs, attacks, count=1 + (len(models) < 3), indices=audit.attacked),
        )
        yield _Picture(
            "Error against budget",
            "From here on, errors are 2-norms in the output's units. "
            "The fitted exponent is 1 where the clean error merely grows, and 2 or more where the "
            "attack finds errors of a new kind.",
            plot_budget({name: found.sweep for name, found in models.items()}),
        )
        yield _Picture(
            "Attack progress",
            "The mean, and the middle 80% of the samples. A curve that still climbs at its end "
            "asks for more steps.",
            plot_attack_progress(attacks),
        )
        field = lambda batch: max(jax.tree.leaves(batch), key=lambda leaf: leaf.size)
        shape, grid = field(xs).shape[1:], audit.oracle.grid
        moved = any((field(result.inputs) != field(xs)).any() for result in attacks.values())
        if moved and shape and shape[-1] >= 16:
            num_dims = grid.num_dims if grid else sum(size > 4 for size in shape[-3:])
            yield _Picture(
                "The perturbation's spectrum",
                "Power in modes that the inputs lack shows faults that the data could not reveal.",
                plot_spectra(xs, attacks, num_dims=num_dims),
            )
        titles = {"jacobian_error": "Jacobian-error norm", "spectral_norm": "spectral norm"}
        metrics = {
            title: {name: getattr(found, field).value for name, found in models.items()}
            for field, title in titles.items()
            if all(getattr(found, field) is not None for found in models.values())
        }
        if metrics:
            yield _Picture(
                "Local metrics against attack gain",
                "One point for each sample. A metric that tracks the gain can stand in for an "
                "attack on new inputs.",
                plot_metrics(attacks, metrics),
            )
    if histories := {name: found.training for name, found in models.items() if found.training}:
        yield _Picture(
            "Training",
            "Each run's loss is on its own pairs, and attacked pairs are harder than clean ones.",
            plot_training(histories),
        )
