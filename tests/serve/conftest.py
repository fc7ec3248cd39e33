import threading
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from PIL import Image

TIMEOUT_SECONDS = 60


@pytest.fixture
def start_server():
    """Return a function that serves a predictor on a free loopback port, and returns its URL."""
    from sigmadepth.serve.server import create_server  # needs the extra `serve`

    servers = []

    def serve_predictor(predictor):
        server, url = create_server(predictor, port=0, model="ann/rooms")
        threading.Thread(target=server.run, daemon=True).start()
        servers.append(server)
        return url

    yield serve_predictor
    for server in servers:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(server.close)


@pytest.fixture
def address(start_server, stub_predictor):
    return start_server(stub_predictor)


@pytest.fixture
def send_request():
    def send_over_socket(address, method, path, body=None, headers=None):
        with closing(HTTPConnection(urlsplit(address).netloc, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return SimpleNamespace(status=response.status, headers=response.headers, body=response.read())

    return send_over_socket


@pytest.fixture
def wall_path(tmp_path):
    """An image for which `stub_predictor` predicts a depth of 4.00 m and a sigma of 0.51 m."""
    Image.new("RGB", (64, 48), (85, 255, 0)).save(tmp_path / "wall.png")
    return tmp_path / "wall.png"
