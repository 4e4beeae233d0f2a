"""Serve a language model through OpenAI's HTTP API: models, completions and chat completions."""

from __future__ import annotations

import argparse
import os
import socket

from planish.cli import options
from planish.cli.commands.generate import open_generator
from planish.cli.spinner import busy, note
from planish.cli.status import Status
from planish.errors import InputError
from planish.extras import needing

EXAMPLES = """\
planish serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4
PLANISH_API_KEY=secret planish serve ./llama --device cuda --host 0.0.0.0"""

_SHUTDOWN_SECONDS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_language_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: only this machine")
    parser.add_argument("--port", type=options.at_least(0), default=8000, help="0 takes any")
    parser.add_argument("--name", help="what clients call the model (default: MODEL)")
    parser.add_argument("--api-key", help="what clients must send (default: $PLANISH_API_KEY)")


def main(arguments: argparse.Namespace) -> Status:
    with needing("serve", "planish serve"):
        import starlette  # noqa: F401
        import uvicorn
    key = os.environ.get("PLANISH_API_KEY") if arguments.api_key is None else arguments.api_key
    with _bound(arguments.host, arguments.port) as listener:
        generator = open_generator(arguments)
        app = generator.app(arguments.name or arguments.language_model, key)
        with busy("warming up"):
            generator.generate([[0]], max_new_tokens=2)
        listener.listen()
        host, port = listener.getsockname()[:2]
        note(f"serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        settings = uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        uvicorn.Server(settings).run([listener])
    return Status.success


def _bound(host: str, port: int) -> socket.socket:
    """A port that is taken is an error at once, not after the model has loaded."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"cannot listen at {host}, port {port}: {error}") from None
    return listener
