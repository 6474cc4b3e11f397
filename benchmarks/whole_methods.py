"""The peak of each method's 8B config, whole, beside the plan. It runs on a card or on the null GPU:

.venv-cuda/bin/python -m tests.null_gpu -m benchmarks.whole_methods
"""

import argparse

from benchmarks.harness import GiB, hardware, print_table
from tests.cuda.steps import method_step

JOBS = [
    "llama3_8B_dpo gradient_accumulation_steps=2",
    "llama3_8B_dpo_offload gradient_accumulation_steps=2",
    "llama3_8B_distillation distillation.teacher_overrides.num_hidden_layers=4",
    "llama3_8B_reward gradient_accumulation_steps=2",
    "llama3_8B_grpo gradient_accumulation_steps=1",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS, help="each a config and its overrides, in quotes")
    rows = []
    for job in parser.parse_args().jobs:
        step = method_step(*job.split())
        error = step.plan.device.total / step.peak - 1
        rows.append([f"`{job}`", f"{step.peak / GiB:.2f}", f"{step.reserved / GiB:.2f}", f"{error:+.1%}"])
    print(hardware())
    print_table(["config", "peak GiB", "reserved", "plan"], rows)


if __name__ == "__main__":
    main()
