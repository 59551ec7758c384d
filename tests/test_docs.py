"""The code in the README, the docs and the examples runs as users would run it."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import oracle_adv as oa

ROOT = Path(__file__).parents[1]


def code_in(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".py":
        return text
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def run(code, folder, **variables):
    environment = os.environ | {"JAX_ENABLE_X64": "0"} | variables
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


PAGES = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")])


@pytest.mark.slow(keep=["constraints.md", "costly.md", "data.md", "models.md"])
@pytest.mark.parametrize("path", [p for p in PAGES if code_in(p)], ids=lambda path: path.name)
def test_a_page_runs_and_prints_no_nan(path, tmp_path):
    for module in re.findall(r"^(?:import|from) (torch|neuralop)\b", code_in(path), re.MULTILINE):
        importlib.import_module(module)  # Without it, the test is skipped.
    if "import cantera" in code_in(path):
        pytest.importorskip("cantera")
    assert "nan" not in run(code_in(path), tmp_path)


def test_the_readme_example_finds_errors_and_removes_them(tmp_path):
    printed = run(code_in(ROOT / "README.md"), tmp_path, XLA_FLAGS="")
    clean, before, after = map(float, printed.split())
    assert before > 2 * clean and after < 0.7 * before


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "objectives --problems darcy",
        "step_rules --problems darcy",
        "training --problems darcy --seconds 0.05 --seeds 1 --methods default",
        "metrics --problems darcy",
    ],
)
def test_a_script_of_the_paper_runs_as_a_toy(command, tmp_path):
    script, *options = command.split()
    path = ROOT / "examples" / "paper" / f"{script}.py"
    arguments = [sys.executable, path, "--size", "trial", "--out", tmp_path, *options]
    subprocess.run(arguments, check=True, env=os.environ | {"JAX_ENABLE_X64": "0"})
    assert json.loads((tmp_path / "trial" / f"{script}-darcy.json").read_text())["tables"]
    assert (tmp_path / "trial" / f"{script}-darcy.png").exists()


def test_the_reference_has_every_public_name():
    documented = re.findall(
        r"^::: oracle_adv\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.M
    )
    assert sorted(documented) == sorted(oa.__all__)


def test_importing_changes_no_setting_and_loads_no_plotting(tmp_path):
    code = (
        "import sys, jax; before = dict(jax.config.values); import oracle_adv; "
        "print(before.items() <= jax.config.values.items(), 'matplotlib' in sys.modules)"
    )
    assert run(code, tmp_path).split() == ["True", "False"]
