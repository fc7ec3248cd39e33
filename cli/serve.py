"""`sigmadepth serve`."""

from typing import Annotated

import typer

from sigmadepth.cli.options import Device, Distilled, Model, OutputKind, PrecisionName
from sigmadepth.cli.predict import load_predictor
from sigmadepth.cli.terminal import print_escaped


def serve(
    model: Model = None,
    output: OutputKind = None,
    distilled: Distilled = False,
    device: Device = None,
    precision: PrecisionName = None,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="The default is reachable from this computer only. There is no login."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="NUMBER", min=0, max=65535, help="0 takes any free port.")
    ] = 8765,
) -> None:
    """Serve an HTTP API, and a page that shows depth and takes measured points."""
    from sigmadepth.serve.server import create_server

    predictor = load_predictor(model, distilled, device, output, precision=precision)
    server, url = create_server(predictor, host, port, model)
    print_escaped(f"Open {url} (Ctrl+C stops the server)")
    print_escaped(f"API: curl --data-binary @photo.jpg {url}v1/predict -o depth.npz")
    server.run()
