import io
import json
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("flask")
pytest.importorskip("openapi_spec_validator")

import jsonschema
import openapi_spec_validator

from sigmadepth.common.errors import InputError
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.infer import Predictor
from sigmadepth.serve import scheduler, schemas
from sigmadepth.serve import server as serve
from sigmadepth.serve.openapi import build_openapi_document

TIMEOUT_SECONDS = 60
DOCUMENT = build_openapi_document()
OPERATION = DOCUMENT["paths"]["/v1/predict"]["post"]


def validate_json(value, content):
    jsonschema.validate(value, content["application/json"]["schema"] | {"components": DOCUMENT["components"]})


def post_image(client, data, query="", accept=None, **headers):
    """Send a request, and assert that the OpenAPI document describes its response."""
    response = client.post(
        f"/v1/predict?{query}", data=data, headers=headers | ({"Accept": accept} if accept else {})
    )
    description = OPERATION["responses"][str(response.status_code)]
    assert response.mimetype in description["content"]
    if response.is_json:
        validate_json(json.loads(response.data, parse_constant=pytest.fail), description["content"])
    for name, header in description.get("headers", {}).items():
        validate_json(json.loads(response.headers[name]), header["content"])
    return response


def load_archive(content):
    maps = dict(np.load(io.BytesIO(content)))
    return maps, json.loads(maps.pop("info").item())


def encode_image(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def client(stub_predictor):
    return serve.create_app(stub_predictor, model="ann/rooms").test_client()


@pytest.fixture
def wall(wall_path):
    return wall_path.read_bytes()


def test_openapi_document_is_valid_and_lists_api_routes(client):
    document = client.get("/openapi.json").json
    openapi_spec_validator.validate(document)
    assert document == DOCUMENT
    routes = {
        rule.rule: rule.methods for rule in client.application.url_map.iter_rules() if "api." in rule.endpoint
    }
    assert {path: {method.upper() for method in item} for path, item in document["paths"].items()} == {
        path: methods - {"HEAD", "OPTIONS"} for path, methods in routes.items()
    }
    health = client.get("/health").json
    validate_json(health, document["paths"]["/health"]["get"]["responses"]["200"]["content"])
    assert [health[key] for key in ("status", "model", "unit", "calibrated")] == [
        "ok",
        "ann/rooms",
        "metres",
        True,
    ]


@pytest.mark.parametrize("parameter", OPERATION["parameters"], ids=lambda parameter: parameter["name"])
def test_documented_parameter_changes_response(parameter, client):
    jsonschema.validate(parameter["example"], parameter["schema"])
    image = encode_image(np.full((540, 720, 3), (85, 255, 0), np.uint8))
    accept = "image/png" if parameter["name"] in ("map", "png_scale") else None
    distance = {"depth_scale": 4400, "sensor_noise": 4.4}.get(parameter["name"])

    def get_response(query):
        points = io.BytesIO(f"x,y,depth\n9,9,{distance}".encode())
        form = {"image": (io.BytesIO(image), "a.png"), "points": (points, "a.csv")}
        return post_image(client, form if distance else image, query, accept)

    response = get_response(f"{parameter['name']}={parameter['example']}")
    assert response.status_code == 200, response.json
    assert response.data != get_response("").data


def test_all_formats_equal_python_result(trained_run, pairs):
    predictor = Predictor.from_pretrained(trained_run)
    pixels = np.array(Image.open(pairs[0].rgb).convert("RGBA"))
    pixels[:9, :9, 3] = 0
    image = encode_image(pixels)
    expected = predictor(pixels, fov=50)
    client = serve.create_app(predictor).test_client()

    response = post_image(
        client, image, "fov=50", "*/*", **{"Content-Type": "application/x-www-form-urlencoded"}
    )
    maps, info = load_archive(response.data)
    assert list(maps) == ["depth", "sigma"] and info == json.loads(response.headers["Sigmadepth-Info"])
    assert (info["fov_source"], info["calibrated"], info["unfamiliar"]) == (
        "argument",
        True,
        expected.unfamiliar,
    )
    np.testing.assert_allclose([maps["depth"], maps["sigma"]], [expected.depth, expected.sigma], rtol=1e-5)

    form = {"image": (io.BytesIO(image), "photo.png")}
    body = post_image(client, form, "fov=50&interval=0.5&weights=true&sigma_parts=1", "application/json").json
    expected_maps = dict(zip(("low", "high"), expected.interval(0.5), strict=True))
    expected_maps |= {
        name: getattr(expected, name) for name in ("depth", "weights", "shape_sigma", "noise_sigma")
    }
    for name, expected_map in expected_maps.items():
        np.testing.assert_allclose(np.array(body[name], float), expected_map, rtol=1e-5)

    millimetres = np.array(Image.open(io.BytesIO(post_image(client, image, "fov=50", "image/png").data)))
    np.testing.assert_allclose(millimetres, 1000 * np.nan_to_num(expected.depth), atol=0.51)


def test_relative_depth_is_never_named_depth(stub_predictor, save_photo):
    stub_predictor.is_relative = True
    stub_predictor.calibration = Calibration(scenes=0)
    client = serve.create_app(stub_predictor).test_client()
    image = save_photo("a.png", 85).read_bytes()
    maps, info = load_archive(post_image(client, image, "sigma_parts=true").data)
    assert all(name.startswith("relative") for name in maps) and len(maps) == 4
    for description in (info, client.get("/health").json):
        assert (description["unit"], description["calibrated"]) == ("relative", False)
    assert not {"depth", "sigma"} & post_image(client, image, "sigma_parts=1", "application/json").json.keys()
    response = post_image(client, image, accept="image/png")
    assert response.headers["Content-Disposition"].endswith("=relative.png")
    values = np.array(Image.open(io.BytesIO(response.data)))
    scale = json.loads(response.headers["Sigmadepth-Info"])["png_scale"]
    np.testing.assert_allclose(values / scale, maps["relative"], rtol=1e-4)
    assert "not calibrated" in post_image(client, image, "interval=0.9").json["error"]

    form = {
        "image": (io.BytesIO(image), "a.png"),
        "points": (io.BytesIO(b"x,y,metres\n3,3,2\n28,9,8"), "a.csv"),
    }
    maps, info = load_archive(post_image(client, form).data)
    assert (info["unit"], info["calibrated"], info["points"]["used"]) == ("metres", False, 2)
    assert maps["depth"][9, 28] == pytest.approx(8, rel=0.02)


def test_uncalibrated_metric_model_is_not_marked_calibrated(stub_predictor, wall):
    stub_predictor.calibration = Calibration(scenes=0)
    client = serve.create_app(stub_predictor).test_client()
    assert not client.get("/health").json["calibrated"]
    assert not load_archive(post_image(client, wall).data)[1]["calibrated"]


@pytest.mark.parametrize(
    ("query", "accept", "status", "message"),
    [
        ("fvo=60", None, 400, "unknown parameter 'fvo'"),
        ("fov=wide", None, 400, "fov: Input should be a valid number"),
        ("fov=nan", None, 400, "fov: Input should be a finite number"),
        ("fov=200", None, 400, "from 5 to 170"),
        ("fov=60&fov=70", None, 400, "expected one value"),
        ("fov=60&intrinsics=50,50,32,24", None, 400, "got both"),
        ("intrinsics=camera.yaml", None, 400, "expected fx,fy,cx,cy"),
        ("intrinsics=0,0,0,0", None, 400, ""),
        ("intrinsics=50,50,32,24,100,30", None, 400, "are for a 100×30 image"),
        ("interval=90", None, 400, "less than or equal to 0.999"),
        ("interval=0.99", None, 400, "needs 99 held-out scenes"),
        ("map=sigma", None, 400, "Accept: image/png"),
        ("map=low", "image/png", 400, "requires interval"),
        ("weights=true", "image/png", 400, "a PNG holds one map"),
        ("sensor_noise=0.1", None, 400, "requires the multipart file 'points'"),
        ("", "text/html", 406, "Accept must allow"),
        ("", "application/json", 406, "set max_side"),
    ],
)
def test_invalid_request_is_refused_without_prediction(
    query, accept, status, message, stub_predictor, client, wall, monkeypatch
):
    stub_predictor.calibration = Calibration(scenes=20)
    monkeypatch.setattr(schemas, "MAX_JSON_PIXELS", 1000)
    monkeypatch.setattr(stub_predictor, "submit_batch", None)
    response = post_image(client, wall, query, accept)
    assert response.status_code == status and message in response.json["error"]


def test_invalid_body_is_refused(client, wall, monkeypatch):
    def create_form(**contents):
        return {name: (io.BytesIO(content), f"a.{suffix}") for name, (content, suffix) in contents.items()}

    image = (wall, "png")
    for data, message in [
        (b"", "the body is empty"),
        (b"photo.jpg", "not an image"),
        (wall[:-40], "damaged"),
        (b"P6 20000 20000 255\n", "over the limit of 120 megapixels"),
        (create_form(image=image, other=image), "but got 2 and 0"),
        (create_form(image=image) | {"fov": "60"}, "parameters in the query string"),
        (create_form(image=image, points=(b"", "h5")), "ends in .csv"),
        (create_form(image=image, points=(b"x,y,metres\n900,1,2", "csv")), "points: row 2"),
    ]:
        response = post_image(client, data)
        assert response.status_code == 400 and message in response.json["error"], response.json
    assert "png_scale below 1.638e+04" in post_image(client, wall, "png_scale=1e5", "image/png").json["error"]
    assert post_image(client, wall, Origin="http://elsewhere.invalid").status_code == 403
    assert post_image(client, wall, Origin="http://localhost").status_code == 200
    response = client.get("/v1/predict")
    assert (response.status_code, list(response.json)) == (405, ["error"]) and "POST" in response.allow


@pytest.mark.parametrize("sends_body", [True, False])
def test_oversized_body_gets_json_error(sends_body, start_server, stub_predictor, send_request, monkeypatch):
    monkeypatch.setattr(serve, "MAX_UPLOAD_BYTES", 1000)
    byte_count = 20_000_000  # more than the sockets' buffers hold
    response = send_request(
        start_server(stub_predictor),
        "POST",
        "/v1/predict",
        bytes(byte_count * sends_body),
        {"Content-Length": byte_count},
    )
    assert (response.status, response.headers["Content-Type"]) == (413, "application/json")
    assert json.loads(response.body) == {"error": "the body is over the limit of 1,000 bytes"}


@pytest.fixture
def blocked_model(stub_predictor, monkeypatch):
    """Block the model until `resume` is set, record its batches' red values, and fail for the values 101 and 102."""
    state = type("State", (), {"started": threading.Event(), "resume": threading.Event(), "batches": []})
    submit_batch = stub_predictor.submit_batch

    def submit_when_resumed(batch, weights):
        reds = [int(image.resized[0, -1, 0]) for image in batch]
        state.batches.append(reds)
        state.started.set()
        assert state.resume.wait(TIMEOUT_SECONDS)
        if 101 in reds:
            raise InputError("has no prediction")
        if 102 in reds:
            raise RuntimeError("a bug")
        return submit_batch(batch)

    monkeypatch.setattr(stub_predictor, "submit_batch", submit_when_resumed)
    yield state
    state.resume.set()


def test_sixteen_clients_are_batched_and_isolated(
    blocked_model, stub_predictor, start_server, send_request, save_photo, monkeypatch
):
    monkeypatch.setattr(stub_predictor, "max_pending_count", 16)
    queued_jobs = threading.Semaphore(0)
    submit = ThreadPoolExecutor.submit

    def count_queued_job(executor, function, *arguments):
        if getattr(function, "__name__", "") == "_run_next_batch":
            queued_jobs.release()
        return submit(executor, function, *arguments)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", count_queued_job)
    address = start_server(stub_predictor)
    reds = range(100, 116)
    with ThreadPoolExecutor(16) as clients:
        futures = {}
        for red in reds:
            photo = save_photo(f"{red}.png", red).read_bytes()
            futures[red] = clients.submit(send_request, address, "POST", "/v1/predict", photo)
            assert queued_jobs.acquire(timeout=TIMEOUT_SECONDS) and blocked_model.started.wait(
                TIMEOUT_SECONDS
            )
        blocked_model.resume.set()
    responses = {red: future.result() for red, future in futures.items()}
    assert [responses.pop(red).status for red in (101, 102)] == [400, 500]
    for red, response in responses.items():
        assert load_archive(response.body)[0]["depth"][0, -1] == pytest.approx(1 + 9 * red / 255)
    assert [batch for batch in blocked_model.batches if len(batch) > 1] == [
        list(reds[start : start + 4]) for start in (1, 5, 9, 13)
    ]


def test_overloaded_server_refuses_requests_and_reports_health(
    blocked_model, stub_predictor, start_server, send_request, wall, monkeypatch
):
    monkeypatch.setattr(serve, "MAX_CONCURRENT_REQUESTS", 1)
    address = start_server(stub_predictor)
    with ThreadPoolExecutor(1) as clients:
        first_request = clients.submit(send_request, address, "POST", "/v1/predict", wall)
        assert blocked_model.started.wait(TIMEOUT_SECONDS)
        response = send_request(address, "POST", "/v1/predict", wall)
        health_status = send_request(address, "GET", "/health").status
        blocked_model.resume.set()
    assert (response.status, response.headers["Retry-After"], health_status) == (503, "1", 200)
    validate_json(json.loads(response.body), OPERATION["responses"]["503"]["content"])
    assert first_request.result().status == send_request(address, "POST", "/v1/predict", wall).status == 200


def test_memory_budget_runs_large_task_alone():
    budget = scheduler.MemoryBudget(4)
    has_started = threading.Event()

    def run_large_task():
        with budget.reserve(10 * scheduler.MAX_PENDING_BYTES):
            has_started.set()

    with budget.reserve(0), budget.reserve(0):
        threading.Thread(target=run_large_task, daemon=True).start()
        assert not has_started.wait(0.05)
    assert has_started.wait(TIMEOUT_SECONDS)


@pytest.mark.skipif(shutil.which("curl") is None, reason="needs curl")
def test_documented_examples_run(address, wall_path, monkeypatch):
    monkeypatch.chdir(wall_path.parent)
    Image.open(wall_path).save("photo.jpg")
    Path("tape.csv").write_text("x,y,metres\n20,20,4.4")
    text = (Path(__file__).parents[2] / "docs/serve.md").read_text("utf-8")
    text = text.replace("http://127.0.0.1:8765/", address)
    commands = re.findall(r"^curl .*", text, re.MULTILINE)
    assert len(commands) >= 4
    for command in commands:
        subprocess.run(f"{command} --fail --noproxy 127.0.0.1", shell=True, check=True, capture_output=True)
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], namespace)
    assert namespace["depth"] == pytest.approx(4, rel=0.02) and namespace["info"]["unit"] == "metres"
    assert [name for name in schemas.PredictQuery.model_fields if f"`{name}`" not in text] == []
