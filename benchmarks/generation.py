"""Generating for 64 prompts of mixed length, against `transformers`' batched `generate`.

Both are greedy, in the same type, with the same weights. An answer ends at a stop token or after `--new-tokens`, and
only the tokens up to there count. The two take turns, in one process, after a short call each to warm up.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import memtune
from benchmarks.harness import hardware, print_table
from memtune.runtime.device import claim_device

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], Prompts]


def _prompts(tokenizer: Any, rows: list[dict[str, str]], system: str | None) -> Prompts:
    opening = [{"role": "system", "content": system}] if system else []
    questions = [f"{row['instruction']}\n\n{row['input']}".strip() for row in rows]
    chats = [[*opening, {"role": "user", "content": question}] for question in questions]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def _transformers(source: str, dtype: str, tokenizer: Any) -> Generate:
    device = claim_device("auto")
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16 if dtype == "bf16" else torch.float32)
    model, stop = model.to(device), tokenizer.eos_token_id

    def generate(prompts: Prompts, new_tokens: int) -> Prompts:
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(device)
        rows = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False)[:, batch["input_ids"].shape[1] :]
        return [row[: row.index(stop) + 1] if stop in row else row for row in rows.tolist()]

    return generate


def _memtune(source: str, dtype: str, more: list[str]) -> Generate:
    config = memtune.load_config({"model": {"source": source}, "dtype": dtype}, more)
    return memtune.Engine(memtune.Model(config), config).generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a JSON list of Alpaca's rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--system-tokens", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="for memtune")
    arguments = parser.parse_args()
    tokenizer, rows = AutoTokenizer.from_pretrained(arguments.model), json.loads(arguments.data.read_text())
    notes = tokenizer(" ".join(row["output"] for row in rows[-20:]))["input_ids"][: arguments.system_tokens]
    jobs = {"mixed lengths": None, "a shared system prompt": f"Notes: {tokenizer.decode(notes)}"}
    peers = {
        "memtune": _memtune(arguments.model, arguments.dtype, arguments.overrides),
        "transformers": _transformers(arguments.model, arguments.dtype, tokenizer),
    }
    table = []
    for job, system in jobs.items():
        prompts, speeds = _prompts(tokenizer, rows[:64], system), {name: [] for name in peers}
        for generate in peers.values():
            generate(prompts[:4], 4)
        for _ in range(arguments.rounds):
            for name, generate in peers.items():
                start = time.perf_counter()
                tokens = sum(map(len, generate(prompts, arguments.new_tokens)))
                speeds[name].append(tokens / (time.perf_counter() - start))
                print(f"{job}, {name}: {speeds[name][-1]:.0f} tokens/s", file=sys.stderr)
        ours, theirs = (statistics.median(found) for found in speeds.values())
        shown = [f"{statistics.median(found):.0f} ({min(found):.0f} to {max(found):.0f})" for found in speeds.values()]
        table.append([job, f"{min(map(len, prompts))} to {max(map(len, prompts))}", *shown, f"{ours / theirs:.2f}x"])
    print(f"{hardware()}; {arguments.dtype}")
    print_table(["prompts", "their tokens", *(f"{name}, tokens/s (range)" for name in peers), "speed"], table)


if __name__ == "__main__":
    main()
