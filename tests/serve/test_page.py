import gc
import io
import json
import shutil
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

pytest.importorskip("flask")

from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.infer import Predictor, Result
from sigmadepth.serve import server as serve
from sigmadepth.serve import uploads


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    playwright.expect.set_options(timeout=60000)
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def page(browser, address):
    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(address)
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def result_refs(stub_predictor, monkeypatch):
    """A weak reference to each result of the predictor."""
    results = []
    original_call = type(stub_predictor).__call__

    def record_call(self, images):
        result = original_call(self, images)
        results.append(weakref.ref(result) if isinstance(result, Result) else None)
        return result

    monkeypatch.setattr(type(stub_predictor), "__call__", record_call)
    return results


def drop_files(page, *paths, text=None):
    """Simulate a native drag and drop of files or directories."""
    items = [{"mimeType": "text/uri-list", "data": text}] if text else []
    data = {"items": items, "files": list(map(str, paths)), "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ["dragEnter", "dragOver", "drop"]:
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 30, "data": data})


def add_point(page, x, y, text):
    page.click("#photo .view", position={"x": x, "y": y})
    page.keyboard.type(f"{text}\n")


def test_pointer_readout_shows_values(page, expect, save_photo):
    page.set_input_files("#file", save_photo("<i>room.png"))
    expect(page.locator("#status")).to_contain_text("<i>room.png: depth in metres")
    expect(page.locator("#model")).to_contain_text("ann/rooms")
    expect(page.locator("#members")).to_contain_text("<b>den</b>: leads on 50% of the pixels")
    near = "Depth 1.00 m Sigma 0.0100 m 90% sure: 0.984 to 1.02 m Most trusted: base (100%)"
    far = "Depth 10.0 m Sigma 0.510 m 90% sure: 9.20 to 10.9 m Most trusted: <b>den</b> (100%)"
    page.hover("#depth .view", position={"x": 5, "y": 5})
    expect(page.get_by_role("status").filter(has_text="Sigma 0")).to_have_text(near)
    expect(page.locator("#warning")).to_be_hidden()

    page.mouse.down()
    page.mouse.move(1200, page.locator("#depth .view").bounding_box()["y"] + 5, steps=5)
    page.mouse.up()
    page.hover("#photo .view", position={"x": 5, "y": 5})
    expect(page.locator("#readout")).to_have_text(far)
    expect(page.locator("#spot")).to_have_text("At 28, 0:")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#spot")).to_have_text("At 28, 1:")
    page.keyboard.press("Escape")
    page.hover("#photo .view", position={"x": 9, "y": 9})
    expect(page.locator("#readout")).to_have_text(near)

    assert page.locator("#depth .view").bounding_box()["width"] > 600
    page.locator("#depth").get_by_text("Enlarge").click()
    assert page.locator("#depth .view").bounding_box()["width"] > 1200


@pytest.fixture
def minimal_caches(monkeypatch):
    """Cache one upload, and its results before and after the latest edits. List this before `page`."""
    monkeypatch.setattr(uploads, "MAX_CACHED_UPLOAD_BYTES", 1)
    monkeypatch.setattr(uploads, "MAX_CACHED_RESULT_BYTES", 2 << 20)


def test_measured_points_update_maps_and_downloads(minimal_caches, page, expect, wall_path, result_refs):
    page.set_input_files("#file", wall_path)
    expect(page.locator("#read-depth")).to_have_text("Depth 4.00 m")
    initial_source = page.get_attribute("#depth .view img", "src")
    for point_count, (x, y, text) in enumerate(
        [(50, 50, "4,4"), (500, 50, "440 cm"), (50, 400, "4.4"), (300, 200, "30")], 1
    ):
        add_point(page, x, y, text)
        expect(page.locator("#points li")).to_have_count(point_count)
    expect(page.locator("#effect")).to_contain_text("3 points used, 1 rejected")
    expect(page.locator("#depth .mark.rejected")).to_have_text("✕ 4")
    expect(page.locator("#read-depth")).to_contain_text("Depth 4.3")
    assert page.get_attribute("#depth .view img", "src") != initial_source
    add_point(page, 400, 300, "4 steps")
    expect(page.locator("#effect")).to_contain_text("'4 steps' is not a distance")
    page.get_by_label("Remove point 4").click()
    expect(page.locator("#effect")).to_contain_text("3 points used.")
    assert len(result_refs) == 1

    # A second upload evicts this photo from the cache, and the page uploads it again.
    page.request.put(f"{page.url}predict", data=wall_path.read_bytes())
    page.fill("#fov", "60")
    page.keyboard.press("Tab")
    expect(page.locator("#downloads")).to_contain_text("points.ply")
    with page.expect_download() as download:
        page.get_by_role("button", name="depth.npy").click()
    assert download.value.suggested_filename == "wall_depth.npy" and len(result_refs) == 3
    assert np.median(np.load(download.value.path())) == pytest.approx(4.4, abs=0.15)


def test_relative_depth_requires_two_points(page, expect, stub_predictor, save_photo):
    stub_predictor.is_relative = True
    stub_predictor.calibration = Calibration(scenes=0)
    page.set_input_files("#file", save_photo("a.png", 85))
    add_point(page, 50, 50, "2")
    expect(page.locator("#effect")).to_contain_text("at least 2 measured points")
    expect(page.locator("#downloads")).to_contain_text("relative.npy")
    add_point(page, 500, 50, "8")
    expect(page.locator("#read-depth")).to_have_text("Depth 8.00 m")
    expect(page.locator("#downloads")).to_contain_text("depth.npy")
    page.get_by_label("Remove point 1").click()
    expect(page.locator("#read-depth")).to_have_text("Relative depth 4.00")


def test_page_handles_selected_and_dropped_inputs(page, expect, stub_predictor, save_photo, tmp_path):
    for red, depth in [(255, "10.0"), (85, "4.00")]:
        page.set_input_files("#file", save_photo("same.png", red))
        expect(page.locator("#read-depth")).to_have_text(f"Depth {depth} m")
        assert page.input_value("#file") == ""

    save_photo("trip/1.png"), save_photo("trip/more/sky.png", blue=255)
    (tmp_path / "trip/notes.txt").write_text("no photo")
    drop_files(page, tmp_path / "trip", save_photo("2.png"))
    expect(page.locator("#status")).to_contain_text("1.png: depth")
    assert page.locator("#photos option").all_inner_texts()[2:] == ["3. 1.png", "4. sky.png", "5. 2.png"]
    drop_files(page, text="https://example.invalid/a.jpg")
    expect(page.locator("#problem")).to_contain_text("Save the photo first")

    stub_predictor.is_relative = True
    page.set_viewport_size({"width": 360, "height": 640})
    page.select_option("#photos", "4. sky.png")
    expect(page.locator("#warning")).to_contain_text("Unfamiliar photo")
    assert not any(unit in page.inner_text("body") for unit in ["metres", "(m)"])
    page.locator("#winner").scroll_into_view_if_needed()
    expect(page.locator("#warning")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    drop_files(page, tmp_path / "trip/notes.txt")
    expect(page.locator("#problem")).to_contain_text("notes.txt: damaged, or not an image")
    expect(page.locator("#result")).to_be_hidden()


def test_downloads_match_predict_outputs(stub_predictor, invoke, wall_path):
    Image.open(wall_path).resize((1400, 70)).save(wall_path)  # wider than the preview
    client = serve.create_app(stub_predictor).test_client()
    key = client.put("/predict?name=wall.png", data=wall_path.read_bytes()).json["key"]
    edits = {"points": [{"x": 1390, "y": 9, "distance": "4.4"}], "fov": 60}
    archive = zipfile.ZipFile(io.BytesIO(client.put(f"/photos/{key}/files/all.zip", json=edits).data))
    listed_names = [
        f"wall_{suffix}" for suffix, *_ in client.put(f"/photos/{key}/maps", json=edits).json["files"]
    ]
    assert archive.namelist() == listed_names
    extras = ["--png", "--interval", 0.9, "--sigma-parts", "--weights", "--ply", "--fov", 60]
    invoke(
        predict,
        wall_path,
        "--model",
        "run",
        "--out",
        "out",
        "--points",
        archive.extract("wall_points.csv"),
        *extras,
    )
    assert {path.name for path in Path("out").iterdir()} == set(listed_names) - {"wall_points.csv"}
    for name in set(listed_names) - {"wall_points.csv", "wall_info.json"}:
        assert archive.read(name) == Path("out", name).read_bytes(), name
    assert json.loads(archive.read("wall_info.json"))["points"]["used"] == 1
    assert client.put(f"/photos/{key}/files/other.npy", json={}).status_code == 404
    assert client.put(f"/photos/{key}/maps", json={"points": [{"x": "a"}]}).status_code == 400


def test_evicted_results_are_recomputed(stub_predictor, wall_path, result_refs, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_CACHED_UPLOAD_BYTES", 4 << 20)
    monkeypatch.setattr(uploads, "MAX_CACHED_RESULT_BYTES", 2 << 20)
    client = serve.create_app(stub_predictor).test_client()
    keys = [client.put("/predict", data=wall_path.read_bytes()).json["key"] for _ in range(6)]
    assert [client.put(f"/photos/{key}/maps", json={}).status_code for key in keys] == [410] * 2 + [200] * 4
    client.put(f"/photos/{keys[-1]}/files/all.zip", json={})
    gc.collect()
    assert [result_ref() is not None for result_ref in result_refs] == [False] * 8 + [True] * 2
    assert not {"depth", "sigma", "weights"} & vars(result_refs[-1]()).keys()


def test_sixteen_clients_download_their_own_depth(address, save_photo, send_request):
    photos = [save_photo(f"{red}.png", red).read_bytes() for red in range(100, 116)]
    all_uploaded = threading.Barrier(len(photos), timeout=60)

    def download_depth(photo):
        key = json.loads(send_request(address, "PUT", "/predict", photo).body)["key"]
        all_uploaded.wait()
        return np.load(io.BytesIO(send_request(address, "PUT", f"/photos/{key}/files/depth.npy", b"{}").body))

    with ThreadPoolExecutor(len(photos)) as clients:
        depths = [depth[0, -1] for depth in clients.map(download_depth, photos)]
    assert depths == pytest.approx(1 + 9 * np.arange(100, 116) / 255)


def test_listed_sizes_match_downloads(stub_predictor, wall_path):
    client = serve.create_app(stub_predictor).test_client()
    route = f"/photos/{client.put('/predict', data=wall_path.read_bytes()).json['key']}"
    files = client.put(f"{route}/maps", json={"fov": 60}).json["files"]
    sizes = {suffix: byte_count for suffix, _, byte_count in files if byte_count}
    assert {"depth.npy", "weights.npy", "points.ply"} <= sizes.keys()
    for suffix, byte_count in sizes.items():
        response = client.put(f"{route}/files/{suffix}", json={"fov": 60})
        assert response.content_length == len(response.data) == pytest.approx(byte_count, rel=0.02)


def test_about_omits_run_path(trained_run):
    predictor = Predictor.from_pretrained(trained_run, "cpu")
    about = serve.create_app(predictor, model=str(trained_run)).test_client().get("/about").json
    assert (
        about["name"] == "run"
        and f"trained on {predictor.manifest.data.fitted} photos from rooms" in about["origin"]
    )
    assert str(trained_run.parents[1]) not in str(about) and "mirrored" in about["members"]["mirrored"]


def test_server_binds_to_loopback_and_reports_port_in_use(address, stub_predictor):
    assert address.startswith("http://127.0.0.1:")
    with pytest.raises(InputError, match=r"try another port \(--port\)"):
        serve.create_server(stub_predictor, port=int(address.rstrip("/").rpartition(":")[2]))


def test_oversized_uploads_and_untrusted_hosts_are_rejected(stub_predictor, save_photo, monkeypatch):
    monkeypatch.setattr(serve, "MAX_UPLOAD_BYTES", 1000)
    client = serve.create_app(stub_predictor, ["localhost"]).test_client()
    photo = save_photo("a.png").read_bytes()
    assert client.put("/predict", data=photo).json["width"] == 32
    assert client.put("/predict", data=photo + bytes(1000)).status_code == 413
    assert client.put("/predict", data=photo, headers={"Host": "elsewhere.invalid"}).status_code == 400


def test_equal_weights_have_no_dominant_member(stub_predictor, save_photo, monkeypatch):
    monkeypatch.setattr(Result, "weights", np.full((2, 24, 32), 0.5))
    response = (
        serve.create_app(stub_predictor).test_client().put("/predict", data=save_photo("a.png").read_bytes())
    )
    assert [member["won"] for member in response.json["members"]] == [0, 0]


def test_transparent_pixels_have_no_readout(browser, expect, start_server, trained_run, rooms_list, tmp_path):
    pixels = np.array(Image.open(load_pairs(rooms_list)[0].rgb).convert("RGBA"))
    pixels[:20, :20, 3] = 0
    Image.fromarray(pixels).save(tmp_path / "cut.png")
    address = start_server(Predictor.from_pretrained(trained_run))
    with browser.new_page() as page:
        page.goto(address)
        page.set_input_files("#file", tmp_path / "cut.png")
        expect(page.locator("#invalid")).to_be_visible()
        page.hover("#photo .view", position={"x": 5, "y": 5})
        expect(page.locator("#readout")).to_have_text("No scene here")
        page.hover("#photo .view", position={"x": 300, "y": 200})
        expect(page.locator("#read-depth")).to_contain_text("Depth ")
        add_point(page, 5, 5, "2")
        expect(page.locator("#points")).to_contain_text("its pixel shows no scene")
        assert "NaN" not in page.inner_text("main")
        with page.expect_download() as download:
            page.get_by_role("button", name="depth.npy").click()
        np.testing.assert_array_equal(np.isnan(np.load(download.value.path())), pixels[..., 3] == 0)


def test_readout_shows_pixel_of_full_resolution_maps(page, expect, tmp_path):
    pixels = np.full((40, 2000, 3), (85, 255, 0), np.uint8)
    pixels[20, 1000] = 170, 102, 0  # the downscaled maps skip this pixel
    Image.fromarray(pixels).save(tmp_path / "large.png")
    page.set_input_files("#file", tmp_path / "large.png")
    expect(page.locator("#readout")).to_contain_text("Depth 7.00 m Sigma 0.210 m 90% sure: 6.66 to 7.35 m")
    page.focus("#panels")
    page.keyboard.press("Shift+ArrowRight")
    expect(page.locator("#read-depth")).to_have_text("Depth 4.00 m")
    page.route("**/pixels/**", lambda route: route.abort())
    page.keyboard.press("Shift+ArrowLeft")
    expect(page.locator("#read-depth")).to_have_text("Depth ≈ 4.00 m")


def test_pixel_values_equal_downloaded_maps(trained_run, pairs, tmp_path):
    Image.open(pairs[0].rgb).resize((1600, 1200)).save(tmp_path / "large.jpg")
    client = serve.create_app(Predictor.from_pretrained(trained_run)).test_client()
    route = f"/photos/{client.put('/predict', data=(tmp_path / 'large.jpg').read_bytes()).json['key']}"
    edits = {"points": [{"x": 901, "y": 333, "distance": "3 m"}]}
    values = client.put(f"{route}/pixels/901/333", json=edits).json
    assert {"depth", "sigma"} <= values.keys()
    for name, value in values.items():
        download = client.put(f"{route}/files/{name.replace('shape', 'shape_sigma')}.npy", json=edits)
        assert np.load(io.BytesIO(download.data))[333, 901] == pytest.approx(value, rel=1e-6)
    assert client.put(f"{route}/pixels/1600/0", json=edits).status_code == 404


def test_cleared_field_of_view_returns_to_exif(browser, expect, start_server, trained_run, pairs, tmp_path):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 26
    Image.open(pairs[0].rgb).save(tmp_path / "phone.jpg", exif=exif)
    with browser.new_page() as page:
        page.goto(start_server(Predictor.from_pretrained(trained_run)))
        page.set_input_files("#file", tmp_path / "phone.jpg")
        expect(page.locator("#fov")).to_have_value("67.3")
        for text, source, fov in [("50", "argument", 50), ("", "exif", 67.3)]:
            page.fill("#fov", text)
            with page.expect_download() as download:
                page.get_by_role("button", name="info.json").click()
            info = json.loads(download.value.path().read_text())
            assert (info["fov_source"], round(info["fov"], 1)) == (source, fov)
        expect(page.locator("#fov")).to_have_value("67.3")
        expect(page.locator("#fov-source")).to_contain_text("is from the photo's EXIF")


def test_slow_click_after_typing_field_of_view_downloads(page, expect, wall_path):
    page.set_input_files("#file", wall_path)
    page.fill("#fov", "60")
    page.get_by_role("button", name="info.json").hover()
    with page.expect_response("**/maps"):
        page.mouse.down()
    page.wait_for_timeout(200)  # the response is rendered by now, unless the page defers that
    with page.expect_download() as download:
        page.mouse.up()
    assert json.loads(download.value.path().read_text())["fov"] == pytest.approx(60)


def test_download_shows_progress_and_ignores_repeated_clicks(page, expect, tmp_path):
    Image.new("RGB", (600, 500), (85, 255, 0)).save(tmp_path / "wall.png")
    page.set_input_files("#file", tmp_path / "wall.png")
    item = page.locator("#downloads li").first
    expect(item).to_contain_text("all of the files below (about 11 MB)")
    routes = []
    page.route("**/files/*", lambda route: routes.append(route))
    item.locator("button").dblclick()
    expect(item).to_contain_text("Preparing…")
    item.locator("button").click(force=True)
    add_point(page, 50, 50, "4.4")  # the page stays usable
    expect(page.locator("#points li")).to_have_count(1)
    expect(item.locator("progress")).to_be_visible()
    with page.expect_download() as download:
        routes[0].continue_()
    expect(item.locator("progress")).to_be_hidden()
    assert len(routes) == 1 and round(download.value.path().stat().st_size / 1e6) == 11


def test_connection_error_is_cleared_by_next_response(page, expect, wall_path):
    page.set_input_files("#file", wall_path)
    page.route("**/files/*", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="depth.npy").click()
    expect(page.get_by_text("The server does not answer")).to_be_in_viewport()
    with page.expect_download():
        page.get_by_role("button", name="depth.npy").click()
    expect(page.get_by_text("The server does not answer")).to_have_count(0)


def test_focus_survives_removed_and_disabled_controls(page, expect, wall_path):
    page.set_input_files("#file", wall_path)
    for point_count in (1, 2):
        add_point(page, 100 * point_count, 50, "4.4")
        expect(page.locator("#points li")).to_have_count(point_count)
    page.click("#unpin")
    expect(page.locator("#panels")).to_be_focused()
    page.get_by_label("Remove point 2").click()
    expect(page.get_by_label("Remove point 1")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#no-points")).to_be_focused()


def test_typed_distance_is_cleared_for_next_photo(page, expect, wall_path, save_photo):
    page.set_input_files("#file", wall_path)
    page.click("#photo .view")
    page.keyboard.type("4.4")
    expect(page.locator("#distance")).to_have_value("4.4")
    page.set_input_files("#file", save_photo("next.png"))
    expect(page.locator("#status")).to_contain_text("next.png: depth")
    expect(page.locator("#distance")).to_have_value("")


def test_phone_controls_are_44_pixels_high(page, expect, wall_path):
    page.set_viewport_size({"width": 360, "height": 640})
    page.set_input_files("#file", [wall_path, wall_path])
    add_point(page, 50, 50, "4.4")
    expect(page.locator("#points li")).to_have_count(1)
    controls = page.locator(":is(button, input, select):visible")
    heights = controls.evaluate_all("controls => controls.map(control => control.offsetHeight)")
    assert len(heights) > 15 and min(heights) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") == 360
