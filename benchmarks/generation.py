"""Generation against `transformers`, on this machine's device with SmolLM2-135M: tokens a second, prompts included.

memtune has its defaults. `transformers` runs in bf16 and in fp32, and for the varied answers at several batch sizes, with its
prompts sorted by length. Its best counts. Answers are greedy, and end where the model ends them unless their length is fixed.
"""

import memtune  # isort: skip (it sets the allocator up before torch loads)

import argparse
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import hardware, print_table

Prompts = list[list[int]]
_EQUAL_TOKENS, _MOST_TOKENS, _VARIED_PROMPTS = 128, 256, 256


def _by_transformers(model: Any, tokenizer: Any, prompts: Prompts, is_equal: bool, batch_size: int) -> int:
    """Returns the number of tokens in the answers, without their padding."""
    prompts, count = sorted(prompts, key=len), 0
    lengths = {"max_new_tokens": _EQUAL_TOKENS, "eos_token_id": None} if is_equal else {"max_new_tokens": _MOST_TOKENS}
    for start in range(0, len(prompts), batch_size):
        inputs = tokenizer.pad({"input_ids": prompts[start : start + batch_size]}, return_tensors="pt").to(model.device)
        for answer in model.generate(**inputs, **lengths, do_sample=False)[:, inputs["input_ids"].shape[1] :].tolist():
            has_ended = not is_equal and tokenizer.eos_token_id in answer
            count += answer.index(tokenizer.eos_token_id) + 1 if has_ended else len(answer)
    return count


def _by_memtune(engine: memtune.Engine, prompts: Prompts, is_equal: bool) -> int:
    answers = (
        engine.generate(prompts, _EQUAL_TOKENS, stop_ids=[]) if is_equal else engine.generate(prompts, _MOST_TOKENS)
    )
    return sum(map(len, answers))


def _speed(write: Callable[[], int]) -> float:
    started = time.perf_counter()
    return write() / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a JSON file of rows with `instruction` and `input`, as Alpaca's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--answers", nargs="+", type=int, default=[8, 32, _VARIED_PROMPTS])
    parser.add_argument(
        "--batch-sizes", nargs="+", type=int, default=[32, 64, 128], help="the peer's, for varied answers"
    )
    parser.add_argument("--types", nargs="+", default=["bfloat16", "float32"], help="the peer's")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    questions = [f"{row['instruction']}\n{row['input']}".strip() for row in json.loads(arguments.prompts.read_bytes())]
    chats = [[{"role": "user", "content": question}] for question in questions[: max(arguments.answers)]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    config = memtune.load_config({"model": {"source": arguments.model}})
    engine = memtune.Engine(memtune.Model(config), config)
    _by_memtune(engine, prompts[:2], is_equal=True)  # to compile
    models = {
        name: AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, name)).to(engine.device)
        for name in arguments.types
    }

    rows = []
    for count in arguments.answers:
        is_equal, asked = count < _VARIED_PROMPTS, prompts[:count]
        peers = {
            f"{name}, {size} at once": functools.partial(
                _by_transformers, models[name], tokenizer, asked, is_equal, size
            )
            for name, size in itertools.product(models, [count] if is_equal else arguments.batch_sizes)
        }
        speeds = {name: [_speed(write)] for name, write in peers.items()}
        best, ours = max(speeds, key=lambda name: speeds[name]), functools.partial(_by_memtune, engine, asked, is_equal)
        own_speeds = [_speed(ours)]
        for _ in range(arguments.rounds - 1):
            speeds[best].append(_speed(peers[best]))
            own_speeds.append(_speed(ours))
        own, peer = statistics.median(own_speeds), statistics.median(speeds[best])
        work = f"{count} answers of {f'{_EQUAL_TOKENS} tokens' if is_equal else f'up to {_MOST_TOKENS} tokens'}"
        rows.append([work, f"{own:,.0f}", f"{peer:,.0f} ({best})", f"{own / peer:.2f}x"])
    print(hardware())
    print_table(["work", "memtune, tokens/s", "`transformers`, tokens/s", "speed"], rows)


if __name__ == "__main__":
    main()
