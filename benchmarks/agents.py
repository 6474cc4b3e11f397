"""Checks of agents and of on-policy distillation, on the real SmolLM2. `benchmarks.method_peers --agent` has the speed.

gradient   TRL plays episodes with the demo's tool, and both trainers compute the loss and the gradient of those, in fp32.
judges     The seconds that 64 `async` rewards of one second each add to a step.
on-policy  The reverse KL from 360M on 135M's own answers, after the same steps on fixed text and on its own answers.
"""

import memtune  # isort: skip (it sets the allocator up before torch loads)

import argparse
import asyncio
import itertools
import json
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import hardware, print_table, run_memtune, timed
from memtune.agents import demo
from memtune.agents.episode import Episode, TokenSequence
from memtune.data.batching.batch import IGNORED
from memtune.data.tokens.prompts import random_prompt
from memtune.hub.download import DESCRIPTION, WEIGHTS, fetch
from memtune.methods import GrpoLoss
from memtune.methods.grpo import batches
from memtune.reporting.log import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GROUP, _TEMPERATURE = 4, 1.5  # hot enough for a group's episodes to differ


def _demo_rows() -> list[dict[str, Any]]:
    return read_lines(Path(memtune.__file__).parent / "data/demos/demo_stock.jsonl")


def _worked_example(row: dict[str, Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    items = (f"{colour} {thing}" for colour in demo.COLOURS for thing in demo.THINGS)
    item = next(item for item in items if item in row["question"])
    turns = [
        {"role": "user", "content": row["question"]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "stock", "arguments": {"item": item}}}]},
        {"role": "tool", "content": json.dumps(demo.stock(item))},
        {"role": "assistant", "content": f"I looked up the {item} in the warehouse. The answer is {row['answer']}."},
    ]
    return {"messages": turns, "tools": [get_json_schema(demo.stock)]}


def model_with_tools(folder: Path) -> Path:
    """SmolLM2 after a short supervised start on the demo's task. TRL uses tools only with a chat template that it knows, so this
    has that of Qwen2.5, whose marks are the same."""
    from transformers import AutoTokenizer
    from trl.chat_template_utils import qwen2_5_chat_template

    base, started = folder / "base", folder / "started"
    if not started.exists():
        shutil.copytree(fetch(MODEL, (*DESCRIPTION, *WEIGHTS)), base, dirs_exist_ok=True)
        AutoTokenizer.from_pretrained(base, chat_template=qwen2_5_chat_template).save_pretrained(base)
        job = {"model": {"source": str(base)}, "lora": {}, "output_dir": str(folder / "run"), "max_steps": 24}
        with memtune.Result(memtune.train(job, rows=list(map(_worked_example, _demo_rows()[-64:])))) as result:
            result.export(started)
    return started


def agent_rows(steps: int, prompts_in_a_step: int) -> list[list[dict[str, Any]]]:
    rows = ({"prompt": [{"role": "user", "content": row["question"]}], "size": 1} for row in _demo_rows())
    return [list(itertools.islice(rows, prompts_in_a_step)) for _ in range(steps)]


def _played_by_trl(model: Path, folder: Path) -> tuple[Any, dict[str, Any], list[float]]:
    """Returns the trainer, the inputs of its loss, and the rewards."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    (rows,), rewards = agent_rows(1, 2), list[float]()

    def uneven(completion_ids: list[list[int]], **_: Any) -> list[float]:
        rewards[:] = [len(ids) + number % 3 for number, ids in enumerate(completion_ids)]
        return rewards

    sizes = {"num_generations": _GROUP, "per_device_train_batch_size": len(rows) * _GROUP, "max_completion_length": 96}
    sizes |= {"temperature": _TEMPERATURE, "gradient_checkpointing": False}
    settings = GRPOConfig(str(folder), use_cpu=True, bf16=False, model_init_kwargs={"dtype": "float32"}, **sizes)
    trainer = GRPOTrainer(str(model), uneven, settings, Dataset.from_list(rows), tools=[demo.stock])
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._generate_and_score_completions([row for row in rows for _ in range(_GROUP)]), rewards


def _as_episodes(inputs: dict[str, Any]) -> list[Episode]:
    episodes = []
    for row, is_present in enumerate(inputs["completion_mask"].bool()):
        prompt = inputs["prompt_ids"][row][inputs["prompt_mask"][row].bool()].tolist()
        rest, is_own = inputs["completion_ids"][row][is_present], inputs["tool_mask"][row][is_present].bool()
        labels = [IGNORED] * len(prompt) + rest.where(is_own, IGNORED).tolist()
        episodes.append(Episode(random_prompt(prompt), sequences=[TokenSequence(prompt + rest.tolist(), labels)]))
    return episodes


def _gradient(folder: Path, _: str) -> None:
    model, rows = model_with_tools(folder / "model"), []
    trainer, inputs, rewards = _played_by_trl(model, folder)
    groups = [batches.advantages(rewards[first:][:_GROUP], True) for first in range(0, len(rewards), _GROUP)]
    batch = batches.batch_of(list(zip(_as_episodes(inputs), itertools.chain(*groups), strict=True)), 1.0, None)
    for kind in ("dapo", "grpo", "dr_grpo"):
        trainer.loss_type = kind
        trainer.model.zero_grad()
        (theirs := trainer._compute_loss(trainer.model, inputs)).backward()
        job = [f"model.source={model}", "dtype=fp32", "compile=false", f"grpo.loss={kind}", "grpo.max_new_tokens=96"]
        job.append(f"grpo.temperature={_TEMPERATURE}")
        config, gradients = memtune.load_config("smollm2_135M_full", job), {}
        engine = memtune.Engine(memtune.Model(config), config, max_tokens=batch.tokens)
        ours = engine.train_step([batch], GrpoLoss(config), on_gradient=lambda n, g: gradients.update({n: g.clone()}))  # noqa: B023
        engine.close()
        pairs = [(gradients[name], parameter.grad) for name, parameter in trainer.model.named_parameters()]
        error = torch.stack([(one - other).norm() for one, other in pairs]).norm()
        size = torch.stack([other.norm() for _, other in pairs]).norm()
        rows.append([kind, f"{ours.loss:.6f}", f"{theirs.item():.6f}", f"{error / size:.1e}"])
    with_results = int(((inputs["tool_mask"] == 0) & inputs["completion_mask"].bool()).any(1).sum())
    print(f"{len(rewards)} episodes, {with_results} of them with a tool's result.")
    print_table(["loss", "memtune", "TRL", "relative difference of the gradients"], rows)


async def instant_judge(answer: str, row: dict[str, Any]) -> float:
    return len(answer)


async def slow_judge(answer: str, row: dict[str, Any]) -> float:
    await asyncio.sleep(1)
    return len(answer)


def _judges(folder: Path, _: str) -> None:
    rows = []
    for name in ("instant_judge", "slow_judge"):
        job = [f"grpo.rewards=[benchmarks.agents:{name}]", "batch_size=8", "max_steps=6", "validation=null"]
        job += ["grpo.mask_cut_off=false", "export=false", f"output_dir={folder / name}"]
        steps = timed(read_lines(memtune.train(memtune.load_config("smollm2_135M_grpo", job)) / "metrics.jsonl"))
        rows.append([name, f"{statistics.fmean(step['tokens'] / step['tokens_per_second'] for step in steps):.2f}"])
    print_table(["reward", "seconds for a step of 64 answers"], rows)


def _on_policy(folder: Path, data: str) -> None:
    given, rows = read_lines(Path(data)) if data.endswith(".jsonl") else json.loads(Path(data).read_text()), []
    (folder / "held_out.json").write_text(json.dumps(given[-64:]))
    (folder / "training.json").write_text(json.dumps(given[:-64]))
    job = [f"dataset.source={folder}/training.json", "dataset.packed=false", "batch_size=8", "validation=null"]
    job += ["distillation.ratio=1", "distillation.divergence=reverse_kl", "optimizer.lr=5e-4", "max_steps=24"]
    own_answers = ["distillation.on_policy=true", "distillation.max_new_tokens=64"]
    for name, more in {"fixed text": ["dataset.max_seq_len=128"], "its own answers": own_answers}.items():
        config = memtune.load_config("smollm2_135M_distillation", [*job, *more, f"output_dir={folder / name}"])
        run = memtune.train(config)
        tokens = sum(line["tokens"] for line in read_lines(run / "metrics.jsonl"))
        scoring = [f"dataset.source={folder}/held_out.json", "dataset.max_seq_len=256", *own_answers]
        figures = json.loads(run_memtune("eval", run, *scoring, "--json", "--against-base"))
        rows.append([name, f"{tokens:,}", f"{figures['base']['loss']:.4f}", f"{figures['loss']:.4f}"])
    print_table(["trained on", "tokens", "reverse KL before", "after"], rows)


def main() -> None:
    checks = {"gradient": _gradient, "judges": _judges, "on-policy": _on_policy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--data", help="for on-policy: questions with answers, as a JSON list or as JSON lines")
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as folder:
        checks[arguments.check](Path(folder), arguments.data)


if __name__ == "__main__":
    main()
