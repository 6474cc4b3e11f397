"""DPO, GRPO and GRPO with a tool against TRL, on SmolLM2-135M: speed and memory on the same rows in the same steps.

Each of TRL's micro-batch sizes runs once. Then memtune and TRL's fastest take turns. Speed is against that one,
and memory is against the one with the lowest peak.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from benchmarks.agents import agent_rows, model_with_tools
from benchmarks.harness import GiB, Measured, hardware, measure, print_table, timed
from benchmarks.trainers import peer_python
from memtune import Config, Data, load_config
from memtune.hub.download import DESCRIPTION, WEIGHTS, fetch
from memtune.runtime.device import claim_device, has_native_bf16
from tests.support.training import examples_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _pair_rows(config: Config) -> list[list[dict[str, Any]]]:
    """Each step's pairs, in TRL's columns. `size` counts their tokens."""
    steps = []
    for step in Data(config):
        examples = [example for batch in step.batches for example in examples_of(batch)]
        steps.append([])
        for (chosen, labels), (rejected, other_labels) in zip(examples[::2], examples[1::2], strict=True):
            row = {"chosen_ids": chosen[labels >= 0].tolist(), "rejected_ids": rejected[other_labels >= 0].tolist()}
            row["prompt_ids"] = chosen[: (labels >= 0).int().argmax()].tolist()
            steps[-1].append(row | {"size": len(chosen) + len(rejected)})
    return steps


def _prompt_rows(config: Config) -> list[list[dict[str, Any]]]:
    data = Data(config)
    rows = [
        {"prompt": [{"role": "user", "content": prompt.question}], "size": 1} for prompt in data.prompts(data.training)
    ]
    return [rows[step * data.rows_per_step :][: data.rows_per_step] for step in range(len(data))]


def _seconds(run: Measured, folder: Path) -> float:
    """Of a step, with its share of a reference pass that came before them all."""
    seconds = [step["tokens"] / step["tokens_per_second"] for step in timed(run.steps)]
    before, tokens = folder / "reference_seconds", [step["tokens"] for step in run.steps]
    share = float(before.read_text()) * sum(timed(tokens)) / sum(tokens) if before.exists() else 0
    return (sum(seconds) + share) / len(seconds)


def _compare(method: str, mode: str, data: str, arguments: argparse.Namespace) -> list[list[Any]]:
    name, folder = f"smollm2_135M_{mode}", arguments.folder / f"{method}-{mode}"
    overrides = [f"dataset.source={data}", "dataset.packed=false", f"max_steps={arguments.steps}", "lr_scheduler=null"]
    overrides += ["export=false", "save_every_minutes=null", "optimizer.lr=1e-5", "batch_size=1"]
    model = fetch(MODEL, (*DESCRIPTION, *WEIGHTS))
    if method == "agent":
        model = model_with_tools(arguments.folder / "model")
        overrides += [f"model.source={model}"]
        overrides += ["grpo.tools=[memtune.agents.demo:stock]", "grpo.max_turns=2", "dataset.max_seq_len=448"]
    if method == "dpo":
        overrides += ["preference.loss=dpo", "gradient_accumulation_steps=4"]
        command, sizes = ["-m", "benchmarks.jobs.memtune_dpo_job"], arguments.pairs_at_once
        job = {"steps": _pair_rows(load_config(name, overrides))}
    else:
        overrides += ["grpo.rewards=[benchmarks/jobs/rewards.py:brevity]", "shuffle=false"]
        answer_tokens = 96 if method == "agent" else 64  # TRL's limit is on all turns together, and memtune's on each
        overrides += [f"grpo.max_new_tokens={answer_tokens}", "grpo.mask_cut_off=false"]  # as in TRL
        overrides += ["gradient_accumulation_steps=2", "dataset.max_rows=100"]
        command, sizes = ["-m", "memtune", "run", "grpo_single_device"], (8, 16)
        steps = agent_rows(arguments.steps, 2) if method == "agent" else _prompt_rows(load_config(name, overrides))
        job = {"steps": steps, "generations": 8, "max_new_tokens": answer_tokens}
    dtype = "bf16" if has_native_bf16(claim_device("auto")) else "fp32"  # TRL's faster choice
    job |= {
        "method": method,
        "mode": mode,
        "model": str(model),
        "dtype": dtype,
        "lr": 1e-5,
    }

    def run(size: int | None, turn: int) -> tuple[float, int]:
        place = folder / f"{size or 'memtune'}-{turn}"
        if size is None:
            found = measure([*command, "--config", name, *overrides, f"output_dir={place}"], place)
        else:
            script = ["-m", "benchmarks.jobs.trl_methods_job", str(place.absolute())]
            found = measure(script, place, peer_python("TRL", arguments.environments), job | {"micro_batch": size})
        return _seconds(found, place), found.peak

    runs = {size: [run(size, 0)] for size in (None, *sizes)}
    fastest = min(sizes, key=lambda size: runs[size][0])
    for turn in range(1, arguments.rounds):
        for size in (None, fastest):
            runs[size].append(run(size, turn))
    medians = {size: [statistics.median(values) for values in zip(*found, strict=True)] for size, found in runs.items()}
    lowest_peak = min(medians[size][1] for size in sizes)
    return [
        [
            f"{'GRPO with a tool' if method == 'agent' else method.upper()}, {mode}",
            f"TRL, {size} in a micro-batch" if size else "memtune",
            len(runs[size]),
            f"{seconds:.1f} ({min(runs[size])[0]:.1f} to {max(runs[size])[0]:.1f})",
            f"{peak / GiB:.2f}",
            f"{medians[fastest][0] / seconds:.2f}x",
            f"{peak / lowest_peak:.0%}",
        ]
        for size, (seconds, peak) in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", help="a file of pairs, for DPO")
    parser.add_argument("--pairs-at-once", nargs="+", type=int, default=[1, 4], help="TRL's micro-batch sizes for DPO")
    parser.add_argument("--prompts", help="a file of questions, for GRPO")
    parser.add_argument("--agent", action="store_const", const="demo_stock", help="GRPO with the demo's tool")
    parser.add_argument("--modes", nargs="+", choices=("full", "lora"), default=["lora", "full"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark-method-peers"))
    parser.add_argument("--environments", type=Path, default=Path(".peers"))
    arguments = parser.parse_args()
    given = {"dpo": arguments.pairs, "grpo": arguments.prompts, "agent": arguments.agent}
    jobs = [(method, data) for method, data in given.items() if data]
    rows = [row for method, data in jobs for mode in arguments.modes for row in _compare(method, mode, data, arguments)]
    print(hardware())
    print_table(["job", "trainer", "runs", "seconds a step (range)", "peak GiB", "speed", "memory"], rows)


if __name__ == "__main__":
    main()
