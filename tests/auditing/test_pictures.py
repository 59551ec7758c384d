import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import oracle_adv as oa
from oracle_adv.core import trees
from oracle_adv.report.plotting import Layout, new_figure, use_log_ticks

SINE = oa.FunctionOracle(jnp.sin)


def labels_fit(figure):
    """Whether no panel, with its labels, leaves the figure or reaches into another's frame."""
    renderer = FigureCanvasAgg(figure).get_renderer()
    figure.draw(renderer)
    for axes in figure.axes:
        box = axes.get_tightbbox(renderer)
        if not all(figure.bbox.contains(*corner) for corner in box.corners()):
            return False
        if any(box.overlaps(other.bbox) for other in figure.axes if other is not axes):
            return False
    return True


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("shape", "panels"),
    [((), 4), ((7,), 4), ((6, 3), 4), ((2, 64), 4), ((9, 8), 5), ((8, 7, 6), 5)],
)
def test_worst_cases_of_any_shape_share_a_centred_scale(shape, panels, key):
    xs = {"u": jax.random.normal(key, (3, *shape), np.float32), "still": np.ones(3, np.float32)}
    ball = oa.LpBall(0.5, mask={"u": True, "still": False})
    oracle = oa.FunctionOracle(lambda x: jnp.sin(x["u"]))
    result = oa.attack(lambda x: x["u"], oracle, xs, ball, key=key, steps=2)
    figure = oa.plot_worst_cases(xs, {"_$": result}, count=2)
    assert labels_fit(figure)
    residuals = [figure.axes[panels - 1], figure.axes[2 * panels - 1]]
    limits = {axes.images[0].get_clim() if axes.images else axes.get_ylim() for axes in residuals}
    ((low, high),) = limits
    assert low == -high
    assert high >= np.abs(result.predictions - result.labels)[result.error.argmax()].max()


@pytest.mark.parametrize("unit", [1e-12, 2e-3, 1, 3e4])
def test_labels_fit_their_margins_in_any_units(unit, key):
    xs = np.float32([[0.1, -0.2, 0.3], [0.9, 0.5, -1], [2, 1, 0]])
    result = jax.device_get(oa.attack(jnp.tanh, SINE, xs, oa.LpBall(0.5), key=key, steps=2))
    fields = ("inputs", "labels", "predictions", "error", "clean_error", "clean_target_norm")
    result = trees.replace(result, **{name: unit * getattr(result, name) for name in fields})
    assert labels_fit(oa.plot_worst_cases(unit * xs, {"model": result}, count=2))

    larger = trees.replace(result, error=1.01 * result.error)
    assert labels_fit(oa.plot_budget({"model": oa.BudgetSweep((0.25, 0.5), (result, larger))}))
    narrow, wide = unit * np.array([[1, 1.001, 1.002], [1, 20, 100]])
    metrics = {"narrow": {"model": narrow}, "wide": {"model": wide}}
    assert labels_fit(oa.plot_metrics({"model": result}, metrics))


def test_the_labels_of_a_logarithmic_axis_never_overlap():
    layout = Layout(width=3.6, height=2.7, column_gap=1, left=1, top=0.3, bottom=0.6)
    figure, ((axes,),) = new_figure(1, 1, layout)
    renderer = FigureCanvasAgg(figure).get_renderer()
    for low, factor in itertools.product([3e-9, 1e-3, 0.7], [1.2, 6, 90, 3e3, 1e14]):
        limits = (low, low * factor)
        axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
        for axis in (axes.xaxis, axes.yaxis):
            use_log_ticks(axis)
            boxes = [label.get_window_extent(renderer) for label in axis.get_ticklabels()]
            assert len(boxes) >= 2 and not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_worst_cases_are_ranked_and_labelled_above_the_floor(key):
    """The errors are 0.1 times the targets' norms of 1 and 2, which stand under a floor of 10."""
    xs = np.float32([[1, 0], [2, 0]])
    identity = oa.FunctionOracle(lambda x: x)
    result = oa.attack(lambda x: 1.1 * x, identity, xs, oa.LpBall(0), key=key, steps=1)
    figure = oa.plot_worst_cases(xs, {"model": result}, indices=[7, 9], floor=10)
    assert figure.axes[0].get_ylabel() == "model\nsample 9\nerror 2% → 2%"
