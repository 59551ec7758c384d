"""CSV and Excel files as people save them, and worst cases that are written back."""

import csv
import json

import numpy as np
import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle_adv as oa
from oracle_adv import cli
from oracle_adv.data.numerals import read_number
from oracle_adv.storage.tables import write_table

CLEAN = "Länge,Werkstoff,drag\n1234.5,Stahl,-0.25\n2,Grauguß,1e-3\n0.125,Stahl,3\n"
GERMAN = "Länge;Werkstoff;drag\r\n1.234,5;Stahl;-0,25\r\n2;Grauguß;1,00E-03\r\n0,125;Stahl;3\r\n"
ROWS = [["Länge", "Werkstoff", "drag"], [1234.5, "Stahl", -0.25], [2, "Grauguß", 1e-3]]
ROWS += [[0.125, "Stahl", 3]]


def load(tmp_path, content, **options):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return oa.load_dataset(tmp_path / "a.csv", **options)


def assert_is_the_clean_table(data):
    inputs = {name: column.tolist() for name, column in data.inputs.items()}
    assert inputs == {"Länge": [1234.5, 2, 0.125], "Werkstoff": [1, 0, 1]}
    assert data.outputs.tolist() == [-0.25, 1e-3, 3]
    assert data.categories == {"Werkstoff": ("Grauguß", "Stahl")}


SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "german": GERMAN.encode("cp1252"),
    "french": GERMAN.replace("1.234", "1\N{NARROW NO-BREAK SPACE}234"),
    "swiss": CLEAN.replace(",", ";").replace("1234", "1'234"),
    "unicode text": GERMAN.replace(";", "\t").encode("utf-16"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "empty rows and columns": ";;;;\n" + GERMAN.replace("\r\n", ";;\r\n;;;;\r\n"),
    "title": "sep=;\nRuns, March;;\nAuthor;Kim\n\n" + GERMAN,
    "spaces": CLEAN.replace(",", " , ").replace("-0", "\N{MINUS SIGN}0"),
    "percent": CLEAN.replace("0.125", "12.5%"),
    "index of pandas": pandas.DataFrame(ROWS[1:], columns=ROWS[0]).to_csv(),
    "units": CLEAN.replace("drag\n", "drag\n[mm],-,(N)\n"),
    "comments": "# Made by hand\n# " + CLEAN + "# The end\n",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_every_way_to_save_a_table_gives_the_same(content, tmp_path):
    assert_is_the_clean_table(load(tmp_path, content, outputs="drag"))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(allow_nan=False))
def test_every_number_is_read_exactly(value):
    assert read_number(repr(value), ".") == value
    assert read_number(f"{value:,}".translate(str.maketrans(".,", ",.")), ",") == value


def test_a_workbook_with_notes_and_sheets(tmp_path):
    book = openpyxl.Workbook()
    for row in (["About"], ["Runs of March"]):
        book.worksheets[0].append(row)
    runs = book.create_sheet("Runs")
    for row in (["A title"], [], *ROWS):
        runs.append(row)
    book.save(tmp_path / "a.xlsx")
    assert_is_the_clean_table(oa.load_dataset(tmp_path / "a.xlsx", outputs="drag"))
    book.copy_worksheet(runs)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match=r"'Runs Copy'.*`sheet`"):
        oa.load_dataset(tmp_path / "a.xlsx", outputs="drag")
    assert_is_the_clean_table(oa.load_dataset(tmp_path / "a.xlsx", outputs="drag", sheet="Runs"))


@pytest.mark.parametrize("decimal", [None, ","])
def test_no_decimal_mark_applies_to_the_numbers_of_a_workbook(decimal, tmp_path):
    cells = {"gap": [1.125, 2.375], "load": ["1,5", "2,25"], "mixed": [1.125, "2,5"]}
    pandas.DataFrame(cells).to_excel(tmp_path / "a.xlsx", index=False)
    found = oa.load_dataset(tmp_path / "a.xlsx", decimal=decimal).inputs
    expected = {"gap": [1.125, 2.375], "load": [1.5, 2.25], "mixed": [1.125, 2.5]}
    assert {name: column.tolist() for name, column in found.items()} == expected


def test_the_error_of_a_formula_is_no_category(tmp_path):
    data = load(tmp_path, "kind,b\nwood,1\n#N/A,2\nNA,3\n#REF!,4\n")
    assert data.categories == {"kind": ("NA", "wood")}
    np.testing.assert_array_equal(data.inputs["kind"], [1, np.nan, 0, np.nan])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1.234;5\n", r"Row 2 .* '1.234' in the column 'a'.*decimal="),
        ("a;b\nHolz;1\nStahl;3\nMittelwert;2\n", "Row 4 .* sum up"),
        ('a,b\n"1,234",5\n', "decimals or thousands"),
        ("a;b\n1,5;1\n2,5;1\n3.5;1\n", "Row 4 .* '3.5'"),
        ("a,b\n1,2\n\nfailed,3\n", "Row 4 .* 'failed' in the column 'a'"),
        ("a,b\n1 mm,2\n3 mm,4\n", "'1 mm'"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "Row 4 .* more cells"),
        ("a,a\n1,2\n", "several columns called 'a'"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "Row 4 .* sum up"),
        ("a,b\nsteel,1\nSteel,2\n", "both 'Steel' and 'steel'"),
        ("steel,1\nwood,2\n", "needs a name for each column"),
        ("a,b\n", "no samples"),
        ("", "is empty"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content)


def test_keywords_settle_the_doubts(tmp_path):
    assert load(tmp_path, "a;b\n1.234;5\n", decimal=",").inputs["a"] == 1234
    assert load(tmp_path, "a;b\n1.234;0.5\n").inputs["a"] == 1.234
    data = load(tmp_path, "a,b\n316L,1\nNA,2\n", categories={"a": ["NA", "6061", "316L"]})
    assert data.inputs["a"].tolist() == [2, 0]
    with pytest.raises(ValueError, match=r"Row 3 .* 'NA' .* not among"):
        load(tmp_path, "a,b\n316L,1\nNA,2\n", categories={"a": ["316L"]})


def test_small_tables(tmp_path):
    assert load(tmp_path, "1,5;2\n3;4\n").inputs.tolist() == [[1.5, 2], [3, 4]]
    assert load(tmp_path, "a\n1,5\n2,5\n", inputs="a").inputs.tolist() == [1.5, 2.5]
    data = load(tmp_path, "on,b\nTRUE,#DIV/0!\nTRUE,\nTRUE,2\n", outputs="b")
    np.testing.assert_array_equal([data.inputs["on"], data.outputs], [[1] * 3, [np.nan, np.nan, 2]])


def test_several_tables_share_their_codes(tmp_path):
    (tmp_path / "1.csv").write_text("kind,b\nwood,1.5\n")
    (tmp_path / "2.csv").write_text("b;kind\n2,5;steel\n3;wood\n")
    data = oa.load_dataset(tmp_path, outputs=["b"], samples=[1, 0])
    assert data.inputs["kind"].tolist() == [0, 1] and data.outputs["b"].tolist() == [2.5, 1.5]


def test_written_text_is_no_formula_and_comes_back(tmp_path):
    texts = ["=1+1", "+x", "-x", "@x", "'=x", "'x", 'a,"b";\nc', "007", "é"]
    write_table(tmp_path / "a.csv", {"=kind": texts, "b": -np.arange(9.0)})
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not any(row[0].startswith(tuple("=+-@")) for row in csv.reader(file))
    data = oa.load_dataset(tmp_path / "a.csv", categories={"=kind": texts})
    assert data.inputs["=kind"].tolist() == (-data.inputs["b"]).tolist() == list(range(9))


PARTS = """
def oracle(x):
    return {"drag": x["speed"] * (1 + x["material"]), "error": x["speed"] ** 2}

def model(x):
    return oracle(x) | {"drag": oracle(x)["drag"] + x["speed"] * (x["material"] // 2)}

def drag(x):
    return oracle(x)["drag"]

def rough_drag(x):
    return drag(x) + x["speed"] / 8 + x["material"] % 1

def make():
    return model
"""


@pytest.mark.slow
def test_an_audit_of_a_table_writes_its_worst_cases_with_their_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "runs.csv").write_text("speed;material\n1,5;wood\n2;steel\n2,5;wood\n3;steel\n")
    box = 'speed = { lower = 1, upper = 4 }\nmaterial = ["wood", "steel", "=<b>"]'
    (tmp_path / "box.toml").write_text(box)
    command = (
        "audit --model parts.py:model --oracle parts.py:oracle --inputs runs.csv --box box.toml"
    )
    cli.main([*command.split(), "--skip-check", "--out", "out"])

    worst = pandas.read_csv("out/worst.csv").iloc[0].to_dict()
    expected = {"material": "'=<b>", "speed": 4, "drag": 12, "drag (model)": 16, "error": 16}
    assert expected.items() <= worst.items()
    figures = json.loads((tmp_path / "out/audit.json").read_text())
    assert worst["error (audit)"] == pytest.approx(figures["worst_error"])
    assert "→ =&lt;b&gt;" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_radius_moves_no_category_and_a_single_output_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "runs.csv").write_text("speed,material,drag\n1,steel,1\n2,wood,4\n")
    command = "audit --model parts.py:rough_drag --oracle parts.py:drag --inputs runs.csv"
    options = "--output-key drag --radius 0.5 --measure drag=absolute --skip-check --out out"
    cli.main([*command.split(), *options.split()])

    worst = pandas.read_csv("out/worst.csv").iloc[0].to_dict()
    assert worst["material"] == "wood"
    assert (worst["speed"], worst["drag"], worst["error"]) == pytest.approx((2.5, 5, 2.5 / 8))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("audit --inputs x.npy --model model.pt", "module:name"),
        ("audit --inputs x.npy --model parts.py", "parts.py:name"),
        ("audit --inputs x.npy --model parts.py:make", "--model must be the model"),
        ("generate --out o.npz --inputs parts.py:make", "--inputs must be arrays"),
        ("generate --out o.npz --inputs none.npy", "no samples"),
        ("generate --out o.npz --inputs flat.npy", "samples are empty"),
        ("generate --out o.npz --inputs x.npy --seed 99999999999999999999999", "--seed .* large"),
        ("generate --out o.npz --inputs a.csv", r"--decimal \. or --decimal ,"),
        ("generate --out o.npz --inputs a.csv --input-key b c", "--input-key has 'c'"),
    ],
)
def test_the_command_line_names_a_mistake(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"parts.py": PARTS, "model.pt": "", "a.csv": "a;b\n1.234;5\n"}.items():
        (tmp_path / name).write_text(text)
    for name, shape in {"x": (8, 4), "none": (0, 4), "flat": (8, 0)}.items():
        np.save(name, np.ones(shape))
    with pytest.raises(SystemExit, match=message):
        cli.main([*words.split(), "--oracle", "parts.py:oracle"])


def test_spaces_set_off_columns_unless_they_may_set_off_thousands(tmp_path):
    values = np.array([[1, 200, 300], [-2.5, 1e-3, 4]])
    np.savetxt(tmp_path / "a.txt", values)
    assert np.allclose(oa.load_dataset(tmp_path / "a.txt").inputs, values)
    np.savetxt(tmp_path / "a.txt", values, header="a b c")
    assert np.allclose(oa.load_dataset(tmp_path / "a.txt").inputs["c"], values[:, 2])
    assert load(tmp_path, "a, b\n1, 200\n2, 300\n").inputs["b"].tolist() == [200, 300]
    assert load(tmp_path, "a b,c\nSteel 316,5\nSteel 304,6\n").inputs["c"].tolist() == [5, 6]
    assert load(tmp_path, "a\n1 200\n2 300\n").inputs["a"].tolist() == [1200, 2300]
    with pytest.raises(ValueError, match="may set off columns or thousands"):
        load(tmp_path, "1 200 300\n2 400 500\n")
