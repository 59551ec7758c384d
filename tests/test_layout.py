"""The package's folders import only from those before them, and its files form no cycle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "oracle_adv"
# The order is that of the table in the guide for contributors, so the two cannot drift apart.
FOLDERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/contributing.md").read_text("utf-8"), re.M)


def file_of(path):
    """The file of a module or a package, or `None` if the path names something inside a file."""
    candidates = (path.with_suffix(".py"), path / "__init__.py")
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def imports_of(file):
    """Our files that this one imports anywhere, also inside functions or only for types."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            paths = [ROOT.joinpath(*alias.name.split(".")) for alias in node.names]
            found.update(map(file_of, paths))
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if node.level else ROOT
            module = base.joinpath(*(node.module or "").split("."))
            found.update(file_of(module / alias.name) or file_of(module) for alias in node.names)
    return found - {None}


IMPORTS = {file: imports_of(file) for file in PACKAGE.rglob("*.py")}


def rank(file):
    """The place of a file's folder. The two public files at the root come after all folders."""
    folder, *rest = file.relative_to(PACKAGE).parts
    return FOLDERS.index(folder) if rest else len(FOLDERS)


def test_every_file_is_in_a_listed_folder():
    assert {file.name for file in PACKAGE.glob("*.py")} == {"__init__.py", "testing.py"}
    assert {file.parent.name for file in PACKAGE.glob("*/*.py")} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    files = list((PACKAGE / folder).rglob("*.py"))
    upwards = [(a, b) for a in files for b in IMPORTS[a] if rank(b) > rank(a)]
    assert any(IMPORTS[file] for file in files) and not upwards


def test_no_files_import_each_other_in_a_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert len(order) == len(IMPORTS)
