import html
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear, gap

import oracle_adv as oa
from oracle_adv.auditing import checks, clean, gradient_search, sampling, stages
from oracle_adv.core.errors import Argument, ArgumentError
from oracle_adv.problems.experiment import headline_figures

NAME = "<b>a&b</b>"
XS = np.float32(np.tile([0, 10, 0], (5, 1)))
IDENTITY = oa.FunctionOracle(lambda x: x)
# Its errors are 0.5 x[0] and 0.01 x[1]. No output has a spread, so each is judged against the size
# of the second, 10. That gives 1% at the inputs, and 5% a step of 1 away.
MODEL = Linear(np.diag(np.float32([1.5, 1.01, 1])))


def audit(model=MODEL, oracle=IDENTITY, xs=XS, **options):
    return oa.audit(model, oracle, xs, oa.LpBall(1.0), progress=False, **options)


def says_nan(text):
    return re.search(r"\bnan\b", re.sub(r'base64,[^"]*', "", text), re.IGNORECASE)


def test_the_figures_and_files_of_a_known_case(tmp_path):
    reference = oa.FunctionOracle(lambda x: 1.0001 * x)
    models = {NAME: MODEL, "$x$ [red]": Linear(np.eye(3, dtype=np.float32))}
    report = audit(models, reference=reference, outputs=XS, suites={"far": {"<i>": XS + 1}})
    assert report.figures["findings"][0] == (
        f"A change of 10% in the input raises the error of {NAME} from 1% to 5% on average, and "
        "to 5% at worst. The solver's own error there is 0.01%."
    )
    figures = report.figures["models"][NAME]
    assert figures["spectral_norm"] == {"mean": pytest.approx(0.5), "exact": True}
    assert figures["jacobian_error"]["mean"] == pytest.approx(1e-3, rel=1e-3)
    assert [row["radius"] for row in figures["budgets"]] == [0.125, 0.25, 0.5, 1]
    assert report.worst_error == pytest.approx(0.05, rel=1e-2) and report.verdict == "undecided"
    assert figures["relative_l2"]["attacked"]["worst"] == pytest.approx(0.26**0.5 / 10, rel=1e-2)
    in_units = [output["worst_in_units"] for output in figures["outputs"]]
    assert in_units == pytest.approx([0.5, 0.11, 0], rel=1e-2)
    assert all(name in str(report) for name in models) and "lower bound" in str(report)

    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.escape(NAME) in page and "<b>" not in page and "<i>" not in page
    assert "http" not in page.split("base64")[0] and page.count("<img") == 4
    saved = json.loads((tmp_path / "audit.json").read_text())
    assert saved["format_version"] == 2 and not says_nan(page)
    assert saved["constraint_settings"]["radius"] == 1 and saved["key"]["data"] == [0, 0]
    assert len({digests["weights"] for digests in saved["model_digests"].values()}) == 2
    assert saved["models"][NAME]["clean"]["mean"] == pytest.approx(0.01, rel=1e-3)
    worst = oa.load_dataset(tmp_path / "worst.npz")
    assert gap(np.abs(worst.inputs[0]), [1, 10, 0]) < 1e-2
    assert np.array_equal(worst.inputs, worst.outputs)
    with pytest.raises(FileExistsError, match="already holds"):
        report.save(tmp_path)


def test_failures_are_counted_and_never_pass(tmp_path):
    xs = XS * np.float32([[1], [1], [-1], [1], [1]])
    oracle = oa.FunctionOracle(lambda x: (x, x[1] > 0), has_status=True)
    report = audit(lambda x: jnp.round(x + 0.3), oracle, xs, steps=4, check=False, max_error=9)
    assert "Every attack failed (4 NO_GRADIENT)" in report.figures["findings"][0]
    assert "1 of 5 clean samples failed (1 FAILED)" in str(report)
    assert report.worst_error == np.inf and report.verdict == "undecided"
    report.save(tmp_path)
    assert not says_nan(str(report) + (tmp_path / "report.html").read_text(encoding="utf-8"))
    saved = json.loads((tmp_path / "audit.json").read_text())
    assert saved["models"]["model"]["attacked"]["mean"] is None


def test_on_a_suite_only_the_models_own_failures_close_the_gate():
    oracle = oa.FunctionOracle(lambda x: (x, x[1] < 50), has_status=True)

    def model(x):
        return jnp.where(x[1] < -50, jnp.nan, 1.01 * x)

    def worst_error(shifted):
        suites = {"far": {"set": shifted}}
        return audit(model, oracle, suites=suites, steps=2, check=False).worst_error

    assert worst_error(10 * XS) == pytest.approx(0.011, rel=1e-2)
    assert worst_error(-10 * XS) == np.inf


def test_results_json_takes_the_relative_l2_error():
    """The error's norm grows from 0.1 to the root of 0.26, over the clean target's 10."""
    headline = headline_figures(audit().figures["models"]["model"])
    assert headline["attacked_relative_error"] == pytest.approx(0.26**0.5 / 10, rel=1e-2)
    assert headline["clean_relative_error"] == pytest.approx(0.01, rel=1e-3)


WRONG_ADJOINT = oa.ExternalOracle(np.sin, lambda x, w: -np.cos(x) * w)


@pytest.mark.parametrize(
    ("options", "message", "argument"),
    [
        ({"oracle": WRONG_ADJOINT}, "taylor.*wrong sign", Argument("check", False)),
        ({"outputs": 2 * XS}, "another problem.*close to 2 times", Argument("outputs", None)),
        ({"outputs": XS[:2]}, "has 2 samples, but the inputs have 5", Argument("outputs")),
        ({"max_solves": 3}, r"is too few: it takes \d", Argument("max_solves", 3)),
    ],
)
def test_errors_carry_the_argument_that_settles_them(options, message, argument):
    with pytest.raises(ArgumentError, match=message) as raised:
        audit(**options)
    assert argument in raised.value.args


def test_all_stages_share_one_chunk_size(monkeypatch):
    """Each other size would compile the solver again."""
    sizes = {}

    def watch(module, name):
        function = getattr(module, name)

        def watched(*args, **options):
            sizes.setdefault(options.get("chunk_size"), set()).add((module, name))
            return function(*args, **options)

        monkeypatch.setattr(module, name, watched)

    watch(clean, "label")
    watch(sampling, "map_samples")
    watch(gradient_search, "run_search")
    for name in ("check_dataset", "examine_solver", "examine_model"):
        watch(checks, name)
    for name in ("jacobian_error", "spectral_norm"):
        watch(stages, name)
    audit(outputs=XS, suites={"far": {"set": XS + 1}}, samples=9)
    assert list(sizes) == [5] and len(sizes[5]) == 8


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "vjp"), [(60, True), (700, True), (300, False), (None, False)])
def test_it_keeps_within_its_solves_and_counts_them_all(limit, vjp):
    calls = []
    oracle = oa.ExternalOracle(lambda x: calls.append(1) or x, (lambda x, w: w) if vjp else None)
    report = audit(oracle=oracle, max_solves=limit)
    assert len(calls) == report.num_solves <= (limit or np.inf)
    assert bool(report.skipped) == bool(limit)
    assert report.worst_error > 0.045


def test_paid_solves_are_made_once_and_handed_back(tmp_path):
    """The solver's own mask hides the first output, where the model is far off."""
    seen, xs = [], np.float32(np.random.default_rng(0).uniform(1, 2, (12, 3)))
    mask = np.array([False, True, True])
    oracle = oa.ExternalOracle(lambda x: seen.append(x.tobytes()) or x, output_mask=mask, workers=4)
    report = audit(oracle=oracle, xs=xs, outputs=xs, steps=2, samples=2, max_error=0.2, check=False)
    assert report.verdict == "pass" and len(seen) == len(set(seen)) == report.num_solves
    assert sum(x.tobytes() in seen for x in xs) == len(report.dataset_check.indices) == 8
    report.save(tmp_path)
    solved = oa.load_dataset(tmp_path / "solved.npz")
    assert {x.tobytes() for x in solved.inputs} == set(seen)
    assert np.array_equal(solved.outputs[:, mask], solved.inputs[:, mask])


@pytest.mark.slow
def test_the_limit_counts_each_step_of_a_rollout():
    calls = []
    step = oa.ExternalOracle(lambda x: calls.append(1) or 0.9 * x)
    oracle = oa.Rollout(step, inputs=[0], target=3)
    report = audit(lambda frames: frames[0], oracle, max_solves=300, check=False)
    assert 100 < len(calls) == report.num_solves <= 300
    assert not any("were left out" in gap for gap in report.gaps)


def test_out_of_time_it_gives_one_short_attack_and_says_so():
    report = audit(max_seconds=1e-3)
    assert len(report.attacked) == 1 and "Left out" in str(report) and report.worst_error > 0.02
