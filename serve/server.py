"""The HTTP server of the API and the web page."""

import ipaddress
import json
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import flask
import waitress
from waitress.channel import HTTPChannel
from waitress.task import ErrorTask
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge, ServiceUnavailable

from sigmadepth.common.errors import InputError
from sigmadepth.data.limits import MAX_UPLOAD_BYTES
from sigmadepth.infer.predictor import Predictor
from sigmadepth.serve.about import describe_model
from sigmadepth.serve.api import create_api_blueprint
from sigmadepth.serve.page import create_page_blueprint
from sigmadepth.serve.scheduler import Scheduler
from sigmadepth.serve.schemas import JSON_TYPE, MAX_CONCURRENT_REQUESTS

_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
# These threads answer /health and refuse requests while `MAX_CONCURRENT_REQUESTS` are in progress.
_SPARE_THREAD_COUNT = 4
_MAX_CONNECTION_COUNT = 200
_RECEIVE_BUFFER_BYTES = 1 << 20
_DISCARD_TIMEOUT_SECONDS = 5
_DISCARD_IDLE_TIMEOUT_SECONDS = 0.5


def create_server(
    predictor: Predictor, host: str = "127.0.0.1", port: int = 8765, model: str | None = None
) -> tuple[Any, str]:
    """Return a waitress server and its URL. The socket is already bound; `run` starts serving requests.

    Args:
        predictor: The model to serve.
        host: The address to bind to.
        port: The port to bind to, or 0 for any free port.
        model: The directory or Hub id that `predictor` was loaded from, for display.
    """
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}, port {port} ({error.strerror}); try another port (--port)"
        ) from error
    bound_address, port = listener.getsockname()[:2]
    url_host = f"[{host}]" if ":" in host else host
    # Restricting the Host header prevents DNS rebinding.
    is_loopback = ipaddress.ip_address(bound_address).is_loopback
    server = waitress.create_server(
        create_app(predictor, ["localhost", "127.0.0.1", url_host] if is_loopback else None, model),
        sockets=[listener],
        threads=MAX_CONCURRENT_REQUESTS + _SPARE_THREAD_COUNT,
        connection_limit=_MAX_CONNECTION_COUNT,
        max_request_body_size=MAX_UPLOAD_BYTES + 1,
        recv_bytes=_RECEIVE_BUFFER_BYTES,
    )
    server.channel_class = _Channel
    return server, f"http://{url_host}:{port}/"


def create_app(
    predictor: Predictor, trusted_hosts: list[str] | None = None, model: str | None = None
) -> flask.Flask:
    """Create the Flask app. Every error is JSON with the key "error".

    Args:
        predictor: The model to serve.
        trusted_hosts: The accepted values of the Host header, or None to accept any.
        model: The directory or Hub id that `predictor` was loaded from, for display.
    """
    app = flask.Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=MAX_UPLOAD_BYTES, TRUSTED_HOSTS=trusted_hosts)
    scheduler = Scheduler(predictor)
    model_description = describe_model(predictor, model)
    app.register_blueprint(create_api_blueprint(scheduler, model_description["name"]))
    app.register_blueprint(create_page_blueprint(scheduler, model_description))
    request_slots = threading.BoundedSemaphore(MAX_CONCURRENT_REQUESTS)

    @app.before_request
    def acquire_request_slot() -> None:
        if flask.request.method in ("POST", "PUT"):
            flask.g.has_slot = request_slots.acquire(blocking=False)
            if not flask.g.has_slot:
                message = f"{MAX_CONCURRENT_REQUESTS} requests are already in progress; try again"
                raise ServiceUnavailable(message, retry_after=1)

    @app.teardown_request
    def release_request_slot(_error: BaseException | None) -> None:
        if flask.g.pop("has_slot", False):
            request_slots.release()

    @app.errorhandler(InputError)
    def handle_input_error(error: InputError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 400

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> tuple[dict[str, str | None], int, dict[str, str]]:
        message = _describe_body_limit() if isinstance(error, RequestEntityTooLarge) else error.description
        return {"error": message}, error.code or 500, dict(error.get_headers()) | {"Content-Type": JSON_TYPE}

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update(
            {"Content-Security-Policy": _CONTENT_SECURITY_POLICY, "X-Content-Type-Options": "nosniff"}
        )
        return response

    return app


def _describe_body_limit() -> str:
    return f"the body is over the limit of {MAX_UPLOAD_BYTES:,} bytes"


class _JsonErrorTask(ErrorTask):
    """Reports the errors that waitress finds before the app is called, such as too long a Content-Length."""

    def execute(self) -> None:
        error = self.request.error
        is_too_large = error.code == RequestEntityTooLarge.code
        body = json.dumps({"error": _describe_body_limit() if is_too_large else error.body}).encode()
        self.status = f"{error.code} {error.reason}"
        self.response_headers.append(("Content-Type", JSON_TYPE))
        self.set_close_on_finish()
        self.content_length = len(body)
        self.write(body)
        if is_too_large and (connection := self.channel.socket) is not None:
            _discard_input(connection)


class _Channel(HTTPChannel):
    error_task_class = _JsonErrorTask


def _discard_input(connection: socket.socket) -> None:
    """Read the rest of a refused body. Closing would reset the connection before the client reads the error."""
    deadline = time.monotonic() + _DISCARD_TIMEOUT_SECONDS
    with suppress(OSError), connection.dup() as duplicate:
        duplicate.settimeout(_DISCARD_IDLE_TIMEOUT_SECONDS)
        while time.monotonic() < deadline and duplicate.recv(_RECEIVE_BUFFER_BYTES):
            pass
