"""The speed and the peak memory of a step on a GPU, or on the null GPU as the card that `--gpu` names.

    .venv-cuda/bin/python -m tests.null_gpu -m benchmarks.gpu_speed --gpu rtx4090 'train llama3_8B_qlora' 'TRL qlora'

A job is one of these, in quotes:

    train CONFIG key=value ...             a training step, with random weights; for GRPO, with answers of full length
    decode:ANSWERS CONFIG key=value ...    one token of every answer, after prompts of 512 tokens each; ANSWERS is for each card
    PEER MODE                              a step of torchtune, TRL or Unsloth on Llama 3.1 8B; MODE is full, lora or qlora

On the null GPU the speed is the slower of the card and the host, so run this on an idle machine.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import trainers
from benchmarks.harness import JobFailed, folder_name, print_table
from benchmarks.jobs import WATCHED_STEPS
from benchmarks.kernel_times import Reading, figures
from benchmarks.work import Work, hollow_model_folder
from memtune.errors import UserError
from memtune.plan.cards import Card, named_card
from tests import null_gpu

_WARM_UP_STEPS, _TIMED_STEPS = 2, 3
_PEERS = {name.lower(): name for name in ("torchtune", "TRL", "Unsloth")}
_OWN_JOB, _PEER_JOB = r"(train|decode:\d+) \S.*", rf"(?i)({'|'.join(_PEERS)}) (full|lora|qlora)"
JOBS = [
    "train llama3_8B_lowmem",
    "train llama3_8B_lora",
    "train llama3_8B_qlora",
    *(f"{peer} {mode}" for peer in _PEERS.values() for mode in ("full", "lora", "qlora")),
]


def _stand_for(card: Card, count: int) -> None:
    """Have the null GPU be this card, in the jobs that this process starts. A variable that is set already stays."""
    rates = {"TFLOPS": card.tflops, "FP32_TFLOPS": card.fp32_tflops, "MEMORY_GBPS": card.memory_gbps}
    settings = {"NAME": card.name, "SM": card.capability, "GIB": card.gib, "GBPS": card.link_gbps, "COUNT": count}
    for name, value in (rates | settings).items():
        os.environ.setdefault(f"NULLGPU_{name}", str(value))


def _own_figures(job: str, cards: int) -> dict[str, Any]:
    launcher = []
    if cards > 1 and not null_gpu.is_loaded():
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={cards}"]
    command = [sys.executable, *launcher, "-m", "benchmarks.jobs.memtune_speed_job", job, str(cards)]
    if (ended := subprocess.run(command, stdout=subprocess.PIPE, text=True)).returncode:
        raise JobFailed(f"It ended with status {ended.returncode}.")
    return json.loads(ended.stdout.splitlines()[-1])


def _peer_figures(job: str, arguments: argparse.Namespace) -> dict[str, Any]:
    peer, mode = job.lower().split()
    count, source = _WARM_UP_STEPS + _TIMED_STEPS + WATCHED_STEPS, hollow_model_folder("8B", arguments.folder)
    work = Work(f"llama3_8B_{mode}", [f"model.source={source}", "dataset.source=synthetic", f"max_steps={count}"])
    setting, folder = trainers.lean_setting(_PEERS[peer], mode), arguments.folder / folder_name(job)
    options = {"steps": work.steps(), "times_kernels": True, "as_published": peer == "torchtune"}
    *steps, last = trainers.measure_peer(setting, mode, work.config, folder, arguments.environments, **options).steps
    timed = steps[_WARM_UP_STEPS:][:_TIMED_STEPS]
    plain = Reading(*(statistics.median(step[name] for step in timed) for name in Reading._fields))
    watched = Reading(*(last[name] for name in Reading._fields))
    return figures(last["tokens"], plain, watched, last["spent"], last["peak_memory_bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="JOB")
    parser.add_argument("--gpu", default="rtx4090", help="the card that the null GPU stands for")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="for memtune's jobs: this many cards")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each job")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark-gpu-speed"))
    parser.add_argument("--environments", type=Path, default=Path(".peers"))
    arguments, rows, failures = parser.parse_args(), [], 0
    for job in arguments.jobs:
        if not re.fullmatch(_OWN_JOB, job) and not (re.fullmatch(_PEER_JOB, job) and arguments.devices == 1):
            parser.error(f"'{job}' is not a job for {arguments.devices} of this card. --help lists the forms.")
    try:
        if null_gpu.is_loaded():
            _stand_for(named_card(arguments.gpu), arguments.devices)
    except UserError as error:
        parser.error(str(error))
    for job in arguments.jobs:
        try:
            line = (
                _own_figures(job, arguments.devices) if re.fullmatch(_OWN_JOB, job) else _peer_figures(job, arguments)
            )
        except JobFailed as error:
            print(f"'{job}' failed. {str(error).splitlines()[-1][:300]}", file=sys.stderr)
            failures += 1
            continue
        if arguments.json:
            print(json.dumps({"job": job} | line), flush=True)
        kinds = ", ".join(f"{kind} {time:,.0f}" for kind, time in line["ms"].items() if time >= 0.5)
        rows.append([f"`{job}`", f"{line['tokens_per_second']:,}", line["peak_gib"], line["host_ms"], kinds])
    if not arguments.json:
        print_table(["job", "tokens/s", "peak GiB", "host, ms", "card, ms"], rows)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
