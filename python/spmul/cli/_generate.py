"""`spmul generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from spmul._core.errors import ArgumentError, FormatError
from spmul._core.extras import require
from spmul.cli._model_options import Model, reporting
from spmul.cli._options import DeviceChoice, DeviceOption, choose_device
from spmul.cli._terminal import note


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="The start of the text; - reads it from standard input.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to write.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token; more samples.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens with this much probability.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Give the prompt as a message in the chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system prompt. It implies --chat.")] = None,
    messages: Annotated[
        Path | None, typer.Option(help="A conversation to go on with: a JSON file with a list of messages, or -.")
    ] = None,
    compile: Annotated[
        bool | None, typer.Option(help="Compile the model on a GPU. By default, for a text long enough to repay it.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="float16, bfloat16 or float32. By default the model's.")] = None,
    device: DeviceOption = DeviceChoice.auto,
) -> None:
    """Continue a prompt or a conversation, and print the text as it is written."""
    request: Any = sys.stdin.read() if prompt == "-" else prompt
    if messages is not None:
        request = [*_read_messages(messages), *([] if request is None else [{"role": "user", "content": request}])]
    if request is None:
        raise ArgumentError("there is nothing to continue; expected a prompt, or --messages")
    models = require("spmul.models", "spmul generate")
    piece = ""
    with reporting():
        for piece in models.generate(
            models.load(model, device=choose_device(device), dtype=dtype),
            request,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            chat=chat,
            system=system,
            compile=compile,
        ):
            print(piece, end="", flush=True)
    print()
    if not piece:
        note("The model ended its text at once.")


def _read_messages(path: Path) -> list[Any]:
    """A list, or an object with one under "messages", as a request to a chat server has."""
    try:
        found = json.loads(sys.stdin.read() if str(path) == "-" else path.read_bytes())
    except ValueError as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    found = found.get("messages") if isinstance(found, dict) else found
    if not isinstance(found, list):
        raise FormatError(f"{path} holds no list of messages")
    return found
