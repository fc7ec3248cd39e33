import csv
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from sigmadepth.data.room_groups import ROOM_GROUPS
from sigmadepth.evaluate.scoring import Scorer
from sigmadepth.report import page as report_page
from sigmadepth.report import pictures
from sigmadepth.store.run import Run
from sigmadepth.train.detector_fitting import fit_detectors
from sigmadepth.train.pipeline import train

MARKUP_NAME = "<script>$x^$"


@pytest.fixture(scope="module")
def report(cli, trained_run, rooms_list, tmp_path_factory):
    """A report on the held-out split of a run with a long directory name and markup in a member name."""
    run = shutil.copytree(trained_run, tmp_path_factory.mktemp("report") / ("long_name_" * 8))
    manifest = run / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"mirrored"', f'"{MARKUP_NAME}"'))
    outputs = ["--json", run / "scores.json", "--export", run / "files"]
    result = cli("report", run, "--ood", rooms_list.parent / "office_0_0003", *outputs)
    assert result.exit_code == 0, result.output
    return SimpleNamespace(
        path=run / "report.html",
        page=(run / "report.html").read_text("utf-8"),
        stdout=result.stdout,
        summary=json.loads((run / "scores.json").read_text()),
        files=run / "files",
        held_out=json.loads(manifest.read_text())["data"]["held_out"],
    )


def test_report_is_self_contained_and_escapes_names(report):
    page = report.page
    count = report.held_out
    assert (
        page.index(f"{count} images of")
        < page.index(f"has seen {count} of these {count}")
        < page.index("siRMSE")
    )
    assert "<script>" not in page and "&lt;script&gt;" in page and "-0.0%" not in page
    assert all(link.startswith(("data:image/", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))


def test_figures_are_embedded_and_exported(report):
    titles = re.findall('alt="([^"]*)', report.page)
    groups = {image["group"] for image in report.summary["per_image"]}
    assert len(groups) > 1 and groups <= set(ROOM_GROUPS)
    expected = [
        "Typical image",
        "Best image",
        "Worst image",
        "Sparsification",
        "Calibration",
        "Learning curves",
    ]
    assert {*expected, "ROC curves", *(f"Typical image of {group}" for group in groups)} <= set(titles)
    stems = {path.stem for suffix in ("png", "jpg") for path in report.files.glob(f"*.{suffix}")}
    assert stems == {title.lower().replace(" ", "_") for title in titles}
    assert (report.files / "calibration.pdf").read_bytes().startswith(b"%PDF")


def test_exported_tables_match_summary(report):
    def read_csv(name):
        return list(csv.DictReader((report.files / name).read_text("utf-8-sig").splitlines()))

    images = sorted(report.summary["per_image"], key=lambda image: -image["sirmse"])
    assert [row["image"] for row in read_csv("worst_images.csv")] == [image["name"] for image in images[:5]]
    assert len(read_csv("per_image.csv")) == len(images) == report.held_out
    first = read_csv("depth.csv")[0]
    assert (first["method"], float(first["rmse"])) == ("ensemble", report.summary["methods"]["meta"]["rmse"])
    members = report.summary["members"]
    assert report.summary["verdicts"]["ensemble"]["best_member"] == min(
        members, key=lambda name: members[name]["sirmse"]
    )


def test_report_fits_viewport_and_matches_stdout(report):
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    stdout = " ".join(report.stdout.split())
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        page.goto(report.path.as_uri())
        page.locator("summary").nth(1).click()
        assert page.locator("details[open]").get_by_text("The root mean square error in metres.").is_visible()
        for width, height in ((1280, 800), (360, 740)):
            page.set_viewport_size({"width": width, "height": height})
            page.evaluate("scrollTo(0, 0)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.get_by_text("Does the ensemble help?").bounding_box()["y"] < height
            assert (
                max(page.eval_on_selector_all("tbody th", "cells => cells.map(cell => cell.offsetWidth)"))
                < width / 2
            )
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        verdicts, rows = (page.locator(selector).all_inner_texts() for selector in (".verdicts li", "tr"))
    assert len(verdicts) == 4 and len(rows) > 30
    assert [text for text in verdicts + rows if " ".join(text.split()) not in stdout] == []


def test_colour_bar_marks_out_of_range_values():
    errors = torch.rand(100, 100)
    assert pictures._create_error_colour_bar("error", [errors]).extend == "neither"
    errors[0, :2] = torch.tensor([6.0, torch.nan])
    bar = pictures._create_error_colour_bar("error", [errors])
    assert (bar.extend, bar.label) == ("max", "error; cyan: up to 6")
    assert bar.style["cmap"](bar.style["norm"](6.0)) == to_rgba(pictures.OVER_COLOUR)
    truth = 2 + torch.rand(100, 100)
    assert pictures._create_depth_colour_bar(truth, [truth.where(errors > 0.001, 0.01)]).extend == "min"


def test_dominant_member_is_undefined_for_tied_weights():
    weights = torch.tensor([[0.5, 0.2, 0.1], [0.5 + 1e-7, 0.2, 0.45], [0, 0.6, 0.45]])
    assert pictures.find_dominant_members(weights[:, None].numpy()).tolist() == [[-1, 2, -1]]


@pytest.mark.parametrize(("rule", "expected"), [("mean", False), ("inverse_variance", True)])
def test_dominant_member_panel_is_omitted_for_equal_weights(rule, expected, trained_run, pairs):
    scorer = Scorer(Run.open(trained_run), pairs)
    scorer.ensemble.meta.rule = rule
    scorer.ensemble.meta.active = [0, 1]
    figure = pictures.plot_prediction_maps(scorer, 0, show_members=False)
    assert ("heaviest member" in [axis.get_title() for axis in figure.axes]) == expected


@pytest.mark.parametrize(("sharpen", "rows"), [(0, ["model"]), (0.05, ["model", "base"])])
def test_single_member_table_has_no_duplicate_rows(
    sharpen, rows, cli, pairs, quick_config, base_only_settings, tmp_path
):
    config = quick_config(
        **base_only_settings, base={"training": {"max_steps": 4}}, meta={"network": {"sharpen": sharpen}}
    )
    run = train(pairs, tmp_path / "run", config).directory
    stdout = cli("evaluate" if sharpen else "report", run, "--export", tmp_path / "files").stdout
    table = csv.DictReader((tmp_path / "files/depth.csv").read_text("utf-8-sig").splitlines())
    assert [row["method"] for row in table] == rows
    assert "ensemble" not in stdout and "oracle" not in stdout


@pytest.mark.parametrize("command", ["evaluate", "report"])
def test_invalid_options_are_rejected_before_scoring(command, cli, run_copy):
    assert cli(command, run_copy, "--max-depth", 3).exit_code == 2
    result = cli(command, run_copy, "--export", run_copy / "manifest.json")
    assert result.exit_code == 1 and "siRMSE" not in result.output


def test_ood_figures_support_checkpoint_member(cli, pairs, quick_config, pretrained, tmp_path):
    members = {"mirrored": None, "public": {"checkpoint": pretrained.dpt, "output": "inverse"}}
    config = quick_config(experts=None, members=members, ood={"default": "disagreement", "accept": 0.5})
    run = train(pairs[:20], tmp_path / "run", config)
    fit_detectors(run.directory, pairs, ["reconstruction"])
    result = cli("report", run.directory, "--ood", pairs[-1].rgb.parent)
    assert result.exit_code == 0, result.output
    assert 'alt="Reconstructions"' in (run.directory / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("active", "weight_panel_count"), [([0], 0), ([0, 2], 2)])
def test_only_active_members_have_panels(active, weight_panel_count, trained_run, pairs):
    scorer = Scorer(Run.open(trained_run), pairs)
    scorer.ensemble.meta.rule = "mean"
    scorer.ensemble.meta.active = active
    titles = [axis.get_title() for axis in pictures.plot_prediction_maps(scorer, 0).axes]
    weight_titles = [title for title in titles if "%" in title]
    assert (
        weight_titles == [f"{name}\n50% ± 0%" for name in scorer.ensemble.active_names][:weight_panel_count]
    )
    assert ("ensemble" in titles) == bool(weight_panel_count)


def test_worst_images_are_titled_by_name(trained_run, pairs):
    figure = pictures.plot_error_maps(Scorer(Run.open(trained_run), pairs), [5, 2])
    assert [axis.get_title().replace("\n", "") for axis in figure.axes[:2]] == [pairs[5].name, pairs[2].name]


@pytest.mark.parametrize(("rule", "uses_unet"), [("base", False), ("unet", True)])
def test_curves_of_unused_unet_are_omitted(rule, uses_unet):
    epochs = [{"epoch": 1, "sirmse": 0.2, "share/base": 1.0, "entropy": 0.0}]
    histories = {name: {"title": name, "epochs": epochs} for name in ("member0", "meta0", "meta0_lean")}
    curves, *weight_figures = report_page._create_training_figures(histories, rule)
    titles = {axis.get_title() for axis in curves.figure.axes} - {""}
    assert titles == (set(histories) if uses_unet else {"member0"}) and len(weight_figures) == uses_unet


@pytest.mark.filterwarnings("error:Glyph")
def test_figures_draw_chinese_names_without_missing_glyphs():
    figure = Figure()
    figure.subplots().set_title("客厅/1.jpg")
    report_page._apply_fallback_fonts(figure)
    assert report_page._encode_figure(figure, "png").startswith(b"\x89PNG")
