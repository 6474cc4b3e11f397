"""The peak of whole models beside the plan: newer ones at 2 x 2,048 tokens, an agent and a teacher.

It runs on a card or on the null GPU:

.venv-cuda/bin/python -m tests.null_gpu -m benchmarks.whole_models
"""

import argparse
import contextlib

import torch

from benchmarks.harness import GiB, hardware, print_table
from memtune import Config, CrossEntropy, Data, Engine, load_config
from memtune.doctor.speed import ThrowawayModel, with_cheap_savers
from memtune.methods.registry import method_of
from memtune.methods.supervised import Supervised
from memtune.plan.estimate import Planner
from memtune.runtime.device import claim_device
from tests.cuda.episodes import agent_step
from tests.cuda.images import image_step
from tests.cuda.steps import QWEN4, RANDOM, Step, empty_the_card, method_step, work_of

_STATE_ON_HOST = "optimizer_in_bwd=true offload_optimizer=host"
_QWEN4 = f"qwen3_5_35B_A3B_qlora model.source={QWEN4}"
JOBS = [
    f"qwen3_30B_A3B_qlora {_STATE_ON_HOST}",
    "qwen3_30B_A3B_qlora_offload",
    f"gpt_oss_20B_qlora {_STATE_ON_HOST}",
    "gemma4_E4B_qlora",
    "gemma4_E4B_qlora offload_tables=true",
    "qwen3_5_9B_qlora",
    f"{_QWEN4} {_STATE_ON_HOST} offload_tables=true offload_weights=host resident_blocks=34",
    f"glm4_7_flash_qlora {_STATE_ON_HOST}",
    "gemma3_4B_lora model.vision=true",
    "qwen3_vl_8B_qlora",
    "llama3_8B_agent",
    "llama3_8B_distillation distillation.on_policy=true dataset.packed=false dataset.max_seq_len=512 batch_size=8",
]


def _supervised_step(config: Config) -> Step:
    model = ThrowawayModel(config)
    plan = Planner(model, claim_device("cuda")).estimate(config)
    with contextlib.closing(Engine(model, config)) as engine:
        for step in Data(config):
            work = work_of(engine.train_step, step.batches, CrossEntropy(config))
    return Step(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), plan, work)


def _row(job: str) -> list[object]:
    name, *overrides = job.split()
    config = load_config(name, [*RANDOM, "max_steps=2", *overrides])
    if config.model.vision:
        step = image_step(name, *overrides)._replace(work=None)  # the stand-ins on the null GPU change the counts
    elif isinstance(method := method_of(config), Supervised):
        step = _supervised_step(with_cheap_savers(config))
    else:
        step = agent_step(name, *overrides)[0] if method.agent() else method_step(name, *overrides)
    error = step.plan.device.total / step.peak - 1
    counts = [f"{step.work.launches:,}", step.work.syncs] if step.work else ["", ""]
    return [f"`{job}`", f"{step.peak / GiB:.2f}", f"{step.reserved / GiB:.2f}", f"{error:+.1%}", *counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS, help="each a config and its overrides, in quotes")
    rows = []
    for job in parser.parse_args().jobs:
        empty_the_card()
        rows.append(_row(job))
    print(hardware())
    print_table(["config", "peak GiB", "reserved", "plan", "launches", "syncs"], rows)


if __name__ == "__main__":
    main()
