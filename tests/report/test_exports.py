import csv
import io
from pathlib import Path

import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.common.output_files import write_results
from sigmadepth.report.exports import ExportTarget, format_csv, format_latex, write_files
from sigmadepth.report.tables import MetricsTable


def create_table(*names, **options):
    rows = [(name, {"rmse": 1 / 3, "gain": -1e-9}) for name in names]
    return MetricsTable("Members", "member", ("rmse", "gain"), rows, **options)


def parse_csv(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_csv_has_full_precision_and_escapes_formulas():
    formulas = ["=1+1", "+a", "-b", "@c", " =d", "\t=e"]
    plain = ['Küche, "neu"', "two\nlines"]
    header, *rows = parse_csv(format_csv(create_table(*formulas, *plain)))
    assert header == ["member", "rmse", "gain"]
    assert [row[0] for row in rows] == [*(f"'{name}" for name in formulas), *plain]
    assert list(map(float, rows[0][1:])) == [1 / 3, -1e-9]


def test_export_includes_std_over_seeds():
    table = create_table("a", std={"a": {"rmse": 0.25}})
    assert [row[3:] for row in parse_csv(format_csv(table))] == [["rmse_std", "gain_std"], ["0.25", ""]]
    assert rb"a & 0.3333 $\pm$ 0.2500 & +0.0\% \\" in format_latex(table)


def test_latex_uses_math_minus_sign():
    assert rb"-a & $-$0.5000 \\" in format_latex(MetricsTable("", "", ["nll"], [("-a", {"nll": -0.5})]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("a_b & 5% $#", r"a\_b \& 5\% \$\#"),
        ('Ku\u0308che "ß"', r"Küche \texttt{\char34}ß\texttt{\char34}"),
        ("厨a", r"\ifdefined\Umathchar 厨\else(U+53A8)\fi{}a"),
        ("[1]*--x", "{[}1]{*}-{}-x"),
        ("^^5c\n\n~", r"\textasciicircum{}\textasciicircum{}5c  \textasciitilde{}"),
    ],
)
def test_latex_escapes_names(name, expected):
    assert format_latex(create_table(name)).decode().splitlines()[4].startswith(f"{expected} & ")


def test_write_files_deduplicates_names_and_preserves_modified_files(tmp_path):
    files = [(title, {"csv": title.encode()}) for title in ("of ../A b", "of a/B")]
    for _ in range(2):
        write_files(ExportTarget(tmp_path / "out", ""), files)
    written = {path.name: path.read_text() for path in tmp_path.rglob("*.csv")}
    assert written == {"of_a_b.csv": "of ../A b", "of_a_b_2.csv": "of a/B"}
    (tmp_path / "out/of_a_b_2.csv").write_text("user")
    with pytest.raises(InputError, match="left as it is"):
        write_files(ExportTarget(tmp_path / "out", ""), files)
    assert (tmp_path / "out/of_a_b_2.csv").read_text() == "user"


def test_write_files_deletes_unmodified_files_of_other_source(tmp_path):
    def export_files(source, *titles):
        write_files(ExportTarget(tmp_path, source), [(title, {"csv": b"1", "png": b"2"}) for title in titles])
        return {path.name for path in tmp_path.glob("[!.]*")}

    (tmp_path / "user.csv").write_text("user")
    write_results(tmp_path / "scores.json", {})
    export_files("first", "a")
    assert export_files("first", "b") == {"user.csv", "scores.json", "a.csv", "a.png", "b.csv", "b.png"}
    (tmp_path / "b.png").write_text("edited")
    assert export_files("second", "c") == {"user.csv", "scores.json", "b.png", "c.csv", "c.png"}


def test_export_deletes_files_of_previous_model(cli, trained_run, rooms_list, tmp_path):
    other_run = Path(__file__).parents[1] / "fixtures/f111cb5_trained/run"

    def export_run(run, name):
        assert cli("evaluate", run, "--data", rooms_list, "--export", tmp_path / name).exit_code == 0
        return {path.name for path in (tmp_path / name).iterdir()}

    assert export_run(trained_run, "reused") > (expected := export_run(other_run, "fresh"))
    assert export_run(other_run, "reused") == expected
