import dataclasses
import json

import jax
import matplotlib.image
import pytest

import oracle_adv as oa
from oracle_adv import cli


def tiny(make):
    def problem(size):
        full = make(size)
        dims = full.oracle.grid.num_dims
        model = lambda key, data: oa.FNO(dims, 2, 4, depth=1, key=key)
        shifted = dict(list(full.shifted.items())[:1])
        return dataclasses.replace(
            full, make_model=model, shifted=shifted, num_test=4, num_attacked=2
        )

    return problem


@pytest.mark.parametrize("name", ["burgers", "darcy"])
def test_run(name, tmp_path, capsys, monkeypatch):
    problem = tiny(cli._PROBLEMS[name])
    monkeypatch.setitem(cli._PROBLEMS, name, problem)
    out = tmp_path / "a [b] & c"
    arguments = ["run", name, "--out", str(out), "--samples", "4", "--epochs", "3"]
    cli.main([*arguments, "--hardening-epochs", "2"])

    results = json.loads((out / "results.json").read_text())
    printed = capsys.readouterr().out
    assert results["format_version"] == 1 and str(out) in printed
    assert [len(results[model]["history"]) for model in ("base", "hardened")] == [3, 2]
    assert matplotlib.image.imread(out / "worst_case.png").std() > 0.05
    bundle = problem("reduced")
    test = bundle.sample(jax.random.split(jax.random.key(0), 7)[1], 4)
    for model in ("base", "hardened"):
        assert f"{results[model]['attacked_mse']:.3g}" in printed
        error = oa.generalisation_error(
            oa.load_model(out / f"{model}.safetensors"), bundle.oracle, test
        )
        assert error.relative.mean() == pytest.approx(results[model]["clean_relative_error"])

    before = (out / "results.json").read_bytes()
    with pytest.raises(SystemExit, match=r"already holds.*--overwrite"):
        cli.main(arguments)
    assert (out / "results.json").read_bytes() == before


def test_mistakes_end_with_one_line(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="is a file"):
        cli.main(["run", "burgers", "--out", str(tmp_path / "file")])
    with pytest.raises(SystemExit, match="--epochs"):
        cli.main(["run", "burgers", "--out", str(tmp_path / "out"), "--epochs", "0"])
