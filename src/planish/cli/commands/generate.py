"""Stream a language model's answer to a prompt, or chat with it.

A model with a chat template answers the prompt, and any other continues it. Options that are left
out take their values in the model's generation config.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

from planish.cli import options
from planish.cli.spinner import busy
from planish.cli.status import Status
from planish.errors import InputError
from planish.generation.generator import Generator
from planish.text import counted, figure

EXAMPLES = """\
planish generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --quantize int4
planish generate HuggingFaceTB/SmolLM2-135M-Instruct --device cuda
planish generate distilbert/distilgpt2 "Once upon a time" --temperature 0.8 --max-new-tokens 50"""

_SAMPLING = {
    "max_new_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "repetition_penalty": float,
    "seed": int,
}


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_language_model(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="with none, start a chat")
    for name, kind in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text")
    parser.add_argument("--raw", action="store_true", help="leave out the chat template")


def open_generator(arguments: argparse.Namespace) -> Generator:
    with busy("loading"):
        settings = (arguments.device, arguments.quantize, arguments.threads)
        return Generator(
            arguments.language_model, *settings, arguments.tokenizer, arguments.max_length
        )


def main(arguments: argparse.Namespace) -> Status:
    generator = open_generator(arguments)
    chosen = {name: vars(arguments)[name] for name in (*_SAMPLING, "stop")}
    is_chat = not arguments.raw and bool(generator._needed_tokenizer("this").chat_template)
    if arguments.prompt is not None:
        prompt = [{"role": "user", "content": arguments.prompt}] if is_chat else arguments.prompt
        _answer(generator, prompt, chosen, is_chat=is_chat)
        return Status.success
    messages: list[dict[str, str]] = []
    while (line := _next_line()) is not None:
        asked = [*messages, {"role": "user", "content": line}]
        try:
            text = _answer(generator, asked if is_chat else line, chosen, is_chat=is_chat)
            messages = [*asked, {"role": "assistant", "content": text}]
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"planish: error: {error}", file=sys.stderr)
    return Status.success


def _next_line() -> str | None:
    try:
        while not (line := input("> " if sys.stdin.isatty() else "").strip()):
            pass
    except EOFError:
        return None
    return line


def _answer(generator: Generator, prompt: Any, chosen: dict[str, Any], *, is_chat: bool) -> str:
    request, times = generator._request_for(prompt, chosen, is_chat=is_chat), list[float]()

    def note_token() -> None:
        if len(request.tokens) > request.prompt_length:
            times.append(time.perf_counter())

    request.on_change, start = note_token, time.perf_counter()
    for piece in generator._pieces(request):
        print(piece, end="", flush=True)
    print(flush=True)
    if times:
        # The first token waits for the whole prompt, so it counts only if it is alone.
        rate = (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 1 / (times[0] - start)
        print(f"{counted(len(times), 'token')}, {figure(rate)} tokens/s", file=sys.stderr)
    return request.completion().text
