"""The methods' 8B configs on a card, cut down to a few blocks."""

import pytest

from memtune.runtime.compiler import why_uncompiled
from memtune.runtime.device import claim_device
from tests.cuda.episodes import agent_step
from tests.cuda.steps import assert_plan_holds, compiles_here, method_step

FEW = "model.overrides.num_hidden_layers=4 gradient_accumulation_steps=2"
TEACHER = "distillation.teacher_overrides.num_hidden_layers=3"


@pytest.mark.parametrize(
    "job",
    [
        "llama3_8B_dpo",
        "llama3_8B_dpo_offload preference.loss=kto",
        f"llama3_8B_distillation {TEACHER}",
        f"llama3_8B_distillation {TEACHER} distillation.divergence=jsd distillation.offload_teacher=none compile=false",
        f"llama3_8B_distillation {TEACHER} distillation.on_policy=true dataset.packed=false dataset.max_seq_len=512",
        "llama3_8B_reward",
        "llama3_8B_grpo grpo.max_new_tokens=32 grpo.temperature=0.7 grpo.beta=0.1 grpo.iterations=2 dataset.max_seq_len=2048 "
        "grpo.mask_cut_off=false",
    ],
)
def test_a_method_runs_and_keeps_to_its_plan(job):
    name, *overrides = job.split()
    assert_plan_holds(method_step(name, *FEW.split(), *overrides))
    assert why_uncompiled(claim_device("cuda")) is None or not compiles_here()


def test_episodes_of_four_turns_keep_to_their_plan():
    """The plan is for prompts that are short, and so share little. Those of this tokenizer are half of an episode."""
    step, figures = agent_step("llama3_8B_agent", *FEW.split(), "share_prefixes=false")
    assert (figures["turns"], figures["failed_calls"], figures["cut_off"], figures["with_advantage"]) == (4, 0, 0, 1)
    assert_plan_holds(step)
