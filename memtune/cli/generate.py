"""Ask a model, an adapter, a checkpoint or a run something. With no prompt or file, chat until an empty line."""

import argparse
import contextlib
import dataclasses
import functools
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from memtune.cli.launch import add_result_arguments
from memtune.errors import UserError, counted, notice

if TYPE_CHECKING:
    from memtune.data.tokens.prompts import Prompt
    from memtune.generation.sampling import Sampling
    from memtune.inference.chat import Chat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run, checkpoint, adapter or model folder, or a hub id")
    parser.add_argument("text", nargs="?", metavar="PROMPT")
    parser.add_argument("--prompt", help="the same as PROMPT")
    parser.add_argument("--input", type=Path, metavar="FILE", help="a file of prompts, in a format that training reads")
    parser.add_argument("--output", type=Path, metavar="FILE", help="for their answers, as a line of JSON for each")
    parser.add_argument("--system", help="a system prompt; default: the run's own")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    form.add_argument("--chat", action="store_true", help="use the template, though the run did not")
    parser.add_argument(
        "--as-is", action="store_true", help="leave out the run's dataset.transform, dataset.template and tools"
    )
    parser.add_argument(
        "--max-new-tokens", type=int, help="default: 256, or more for long references or a model that reasons"
    )
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=1.0, help="draw from the likeliest tokens that have this share")
    parser.add_argument("--top-k", type=int, help="draw from this many of the likeliest tokens")
    parser.add_argument("--seed", type=int, help="default: other answers each time")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="shown with the first question")
    parser.add_argument("--device", default="auto")
    add_result_arguments(parser)


def _typed() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline().strip()):
            return
        yield line


def _check(arguments: argparse.Namespace) -> None:
    if (arguments.max_new_tokens is not None and arguments.max_new_tokens < 1) or arguments.temperature < 0:
        raise UserError("--max-new-tokens must be at least 1, and --temperature at least 0.")
    if arguments.prompt and arguments.text:
        raise UserError("There are two prompts. Give one, in quotes.")
    if bool(arguments.input) != bool(arguments.output):
        raise UserError("--input and --output go together: --input prompts.jsonl --output answers.jsonl")
    if arguments.input and (arguments.prompt or arguments.text or arguments.image):
        raise UserError("With --input, the prompts and their images are in the file. Leave out the others.")
    if not arguments.temperature and (arguments.top_p != 1 or arguments.top_k or arguments.seed is not None):
        notice("--top-p, --top-k and --seed do nothing at --temperature 0, where the likeliest token is taken.")


def _with_limit(sampling: "Sampling", arguments: argparse.Namespace, prompts: list["Prompt"]) -> "Sampling":
    from memtune.data.tokens.prompts import answer_limit

    return dataclasses.replace(sampling, max_new_tokens=arguments.max_new_tokens or answer_limit(prompts))


def _converse(arguments: argparse.Namespace, chat: "Chat", sampling: "Sampling", seed: int) -> None:
    messages: list[dict[str, str]] = []
    given, show = arguments.prompt or arguments.text, functools.partial(print, end="", flush=True)
    known = [chat.prompt([], given, arguments.image)] if given else []  # so that it is checked before the weights load
    with chat.open(bool(arguments.image), known) as engine:
        for turn, prompt in enumerate(known or (chat.prompt(messages, line, arguments.image) for line in _typed())):
            of_this_turn = dataclasses.replace(_with_limit(sampling, arguments, [prompt]), seed=seed + turn)
            answer, is_cut_off = chat.reply(engine, prompt, of_this_turn, show)
            print()
            if is_cut_off and not arguments.max_new_tokens:
                notice(
                    f"The answer was cut off after {of_this_turn.max_new_tokens:,} tokens. --max-new-tokens sets that limit."
                )
            messages += [{"role": "user", "content": prompt.question}, {"role": "assistant", "content": answer}]


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from memtune.data.tokens.prompt_files import read_prompts
    from memtune.generation.sampling import Sampling
    from memtune.inference.chat import Chat
    from memtune.inference.opening import open_result

    seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
    sampling = Sampling(temperature=arguments.temperature, top_p=arguments.top_p, top_k=arguments.top_k, seed=seed)
    with contextlib.closing(open_result(arguments.model, arguments.trust_remote_code, arguments.base)) as result:
        raw = arguments.raw if arguments.raw or arguments.chat else None
        chat = Chat(result, arguments.device, arguments.system, raw, arguments.as_is)
        if arguments.input:
            file, output = arguments.input.expanduser(), arguments.output.expanduser()
            prompts = read_prompts(file, chat.prompter, chat.editor)
            sampling = _with_limit(sampling, arguments, prompts)
            chat.answer_file(file, output, prompts, sampling, seed_was_given=arguments.seed is not None)
            print(f"{counted(len(prompts), 'answer')}: {arguments.output}")
        else:
            _converse(arguments, chat, sampling, seed)
