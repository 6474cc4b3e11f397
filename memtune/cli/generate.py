"""Ask a model, an adapter, a checkpoint or a run something. With no prompt, chat until an empty line."""

import argparse
import sys
from collections.abc import Iterator

from memtune.cli.launch import add_result_arguments
from memtune.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run, checkpoint, adapter or model folder, or a hub id")
    parser.add_argument("text", nargs="?", metavar="PROMPT")
    parser.add_argument("--prompt", help="the same as PROMPT")
    parser.add_argument("--system", help="a system prompt; default: the run's own")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="shown with the first question")
    parser.add_argument("--device", default="auto")
    add_result_arguments(parser)


def _typed() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline().strip()):
            return
        yield line


def run(arguments: argparse.Namespace) -> None:
    if arguments.max_new_tokens < 1 or arguments.temperature < 0:
        raise UserError("--max-new-tokens must be at least 1, and --temperature at least 0.")
    if arguments.prompt and arguments.text:
        raise UserError("There are two prompts. Give one, in quotes.")
    from memtune.evaluation.chat import Chat

    chat = Chat(arguments.model, arguments.device, arguments.trust_remote_code, arguments.base, bool(arguments.image))
    prompt = arguments.prompt or arguments.text
    if arguments.system and (arguments.raw or not chat.tokenizer.chat_template):
        raise UserError("--system needs a chat template. Put that text in the prompt instead.")
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    questions = [prompt] if prompt else _typed()
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = ""
        for piece in chat.reply(
            messages, arguments.max_new_tokens, arguments.temperature, arguments.raw, arguments.image
        ):
            print(piece, end="", flush=True)
            answer += piece
        print()
        messages.append({"role": "assistant", "content": answer})
