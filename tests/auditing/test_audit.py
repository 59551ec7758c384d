import html
import io
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear, gap

import oracle_adv as oa

NAME = "<b>a&b</b>"
XS = np.float32(np.tile([0, 10, 0], (5, 1)))
IDENTITY = oa.FunctionOracle(lambda x: x)
# Its error is 0.5 x[0] and 0.01 x[1]: 1% at the inputs, and about 5% a step of 1 away.
MODEL = Linear(np.diag(np.float32([1.5, 1.01, 1])))


def audit(model=MODEL, oracle=IDENTITY, xs=XS, **options):
    return oa.audit(model, oracle, xs, oa.LpBall(1.0), progress=False, **options)


def test_the_figures_and_files_of_a_known_case(tmp_path):
    reference = oa.FunctionOracle(lambda x: 1.0001 * x)
    models = {NAME: MODEL, "$x$ [red]": Linear(np.eye(3, dtype=np.float32))}
    report = audit(models, reference=reference, outputs=XS, suites={"far": {"<i>": XS + 1}})
    assert report.figures["findings"][0] == (
        f"A change of 10% in the input raises the error of {NAME} from 1% to 5.1% on average, and "
        "to 5.1% at worst. The solver's own error there is 0.01%."
    )
    figures = report.figures["models"][NAME]
    assert figures["spectral_norm"] == {"mean": pytest.approx(0.5), "exact": True}
    assert figures["jacobian_error"]["mean"] == pytest.approx(1e-3, rel=1e-3)
    assert [row["radius"] for row in figures["budgets"]] == [0.125, 0.25, 0.5, 1]
    assert report.worst_error == pytest.approx(0.26**0.5 / 10, rel=1e-2)
    assert all(name in str(report) for name in models) and "lower bound" in str(report)

    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.escape(NAME) in page and "<b>" not in page and "<i>" not in page
    assert "http" not in page.split("base64")[0] and page.count("<img") == 4
    saved = json.loads((tmp_path / "audit.json").read_text())
    assert saved["format_version"] == 1 and saved["models"][NAME]["clean"]["mean"] == pytest.approx(
        0.01, rel=1e-3
    )
    worst = oa.load_dataset(tmp_path / "worst.npz")
    assert gap(np.abs(worst.inputs[0]), [1, 10, 0]) < 1e-2 and np.array_equal(
        worst.inputs, worst.outputs
    )
    with pytest.raises(FileExistsError, match="already holds"):
        report.save(tmp_path)


def test_failures_are_counted_and_never_pass(tmp_path):
    xs = XS * np.float32([[1], [1], [-1], [1], [1]])
    oracle = oa.FunctionOracle(lambda x: (x, x[1] > 0), has_status=True)
    report = audit(lambda x: jnp.round(x + 0.3), oracle, xs, steps=4)
    assert "Every attack failed (4 NO_GRADIENT)" in report.figures["findings"][0]
    assert "1 of 5 clean samples failed (1 FAILED)" in report._repr_html_()
    assert report.worst_error == np.inf
    report.save(tmp_path)
    assert (
        json.loads((tmp_path / "audit.json").read_text())["models"]["model"]["attacked"]["mean"]
        is None
    )


def test_the_worst_clean_input_is_attacked_and_unmeasured_ones_never_pass():
    xs = np.float32(np.tile(XS, (8, 1)))
    xs[17, 0] = 10
    report = audit(xs=xs, samples=2, steps=3)
    assert report.figures["models"]["model"]["attacked"]["worst_sample"] == 17
    assert 0.35 < report.worst_error < 0.4 and audit(xs=xs, max_solves=30).worst_error == np.inf
    assert audit(lambda x: x + 0.01, steps=3).worst_error == pytest.approx(1e-3 * 3**0.5, rel=1e-3)


def test_a_wrong_adjoint_stops_the_audit():
    with pytest.raises(ValueError, match=r"taylor.*wrong sign"):
        audit(oracle=oa.ExternalOracle(np.sin, lambda x, w: -np.cos(x) * w))


@pytest.mark.parametrize(("limit", "vjp"), [(60, True), (700, True), (300, False), (None, False)])
def test_it_keeps_within_its_solves_and_counts_them_all(limit, vjp):
    calls = []
    oracle = oa.ExternalOracle(lambda x: calls.append(1) or x, (lambda x, w: w) if vjp else None)
    report = audit(oracle=oracle, max_solves=limit)
    assert len(calls) <= report.num_solves <= (limit or np.inf) and bool(report.skipped) == bool(
        limit
    )
    assert report.worst_error > 0.045


def test_out_of_time_it_gives_one_short_attack_and_says_so():
    report = audit(max_seconds=1e-3)
    assert len(report.attacked) == 1 and "Left out" in str(report) and report.worst_error > 0.02


@pytest.mark.parametrize(
    ("shape", "panels"),
    [((), 4), ((7,), 4), ((6, 3), 4), ((2, 64), 4), ((9, 8), 5), ((8, 7, 6), 5)],
)
def test_worst_cases_of_any_shape_share_a_centred_scale(shape, panels, key):
    xs = {"u": jax.random.normal(key, (3, *shape), np.float32), "still": np.ones(3, np.float32)}
    ball = oa.LpBall(0.5, mask={"u": True, "still": False})
    result = oa.attack(
        lambda x: x["u"], oa.FunctionOracle(lambda x: jnp.sin(x["u"])), xs, ball, key=key, steps=2
    )
    figure = oa.plot_worst_cases(xs, {"_$": result}, count=2)
    figure.savefig(io.BytesIO(), dpi=20)
    residuals = [figure.axes[panels - 1], figure.axes[2 * panels - 1]]
    limits = {axes.images[0].get_clim() if axes.images else axes.get_ylim() for axes in residuals}
    (low, high), *others = limits
    assert (
        not others
        and low == -high
        and high >= np.abs(result.predictions - result.labels)[result.error.argmax()].max()
    )
