"""The docstring of a public name describes all its arguments, and its examples run."""

import annotationlib
import enum
import inspect
import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv import testing

PUBLIC = {name: getattr(module, name) for module in (oa, testing) for name in module.__all__}


def descriptions_in(docstring):
    """The text of each entry under `Args` or `Attributes`, by its name."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", docstring, re.MULTILINE)
    entries = re.findall(r"^ {4}\**(\w+): (.*(?:\n {8}.*)*)", "".join(sections), re.MULTILINE)
    return dict(entries)


def omissions(public):
    """What the docstring of a function or a class leaves out."""
    docstring = inspect.cleandoc(public.__doc__ or "")
    described = descriptions_in(docstring)
    if isinstance(public, enum.EnumType):
        return [member.name for member in public if member.name not in described]

    is_class = inspect.isclass(public)
    function = public.__init__ if is_class else public
    if is_class and issubclass(public, tuple):  # A named tuple takes its fields in `__new__`.
        function = public.__new__
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    missing = [] if docstring else ["a docstring"]
    for name, parameter in signature.parameters.items():
        if name == "self" or name.startswith("_"):
            continue
        if name not in described:
            missing.append(name)
        elif parameter.default is not parameter.empty and "default" not in described[name]:
            missing.append(f"the default of {name}")
    if not is_class and signature.return_annotation != "None" and "\nReturns:\n" not in docstring:
        missing.append("what it returns")
    return missing


def test_every_argument_and_result_is_described():
    found = {name: omissions(public) for name, public in PUBLIC.items()}
    assert {name: missing for name, missing in found.items() if missing} == {}


def test_omissions_are_noticed():
    def function(first, second, third=3):
        """Adds numbers.

        Args:
            first: A number.
            third: Another number.
        """

    assert omissions(function) == ["second", "the default of third", "what it returns"]


def example_of(public):
    blocks = re.findall(r"^ *```python\n(.*?)^ *```", public.__doc__, re.DOTALL | re.MULTILINE)
    return "\n".join(map(textwrap.dedent, blocks))


@pytest.mark.slow(keep=["ExternalOracle", "generalisation_error"])
@pytest.mark.parametrize("name", [name for name, public in PUBLIC.items() if example_of(public)])
def test_an_example_runs_and_prints_what_it_says(name, tmp_path, monkeypatch, capsys):
    """A comment such as `# -> 3.0` gives a line that the example must print."""
    code = example_of(PUBLIC[name])
    monkeypatch.chdir(tmp_path)
    with (  # These are JAX's own defaults, which users have.
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        exec(code, {"__name__": "__main__", "jax": jax, "jnp": jnp, "np": np, "oa": oa})
    printed = capsys.readouterr().out
    promised = re.findall(r"# -> (.*)", code)
    assert [line for line in printed.splitlines() if line in promised] == promised, printed
    assert not re.search(r"\bnan\b", printed)
