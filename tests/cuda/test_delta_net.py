"""The kernels of flash-linear-attention. It tunes them for minutes at their first use, so these tests have their own process."""

import pytest
import torch

from memtune import CrossEntropy, Engine, load_config
from memtune.doctor.speed import ThrowawayModel
from memtune.models.kernels import delta_rule
from memtune.plan.estimate import Planner
from memtune.runtime.device import claim_device
from memtune.runtime.fast_kernels import Kernel
from tests.cuda.steps import Step, assert_plan_holds, empty_the_card, last_step, work_of
from tests.cuda.test_prefixes import rows
from tests.cuda.test_twins import assert_twin_takes_over


def test_the_delta_net_takes_the_librarys_kernels(monkeypatch):
    monkeypatch.setattr(delta_rule, "chunked_delta_rule", None)
    step = last_step("qwen3_5_9B_qlora", blocks=4)
    assert_plan_holds(step)
    assert step.work is None or step.work.syncs == 1


@pytest.mark.null_gpu
def test_a_run_takes_plain_pytorch_where_they_are_wrong(distrusting, notices):
    assert_twin_takes_over(Kernel.DELTA_RULE, "qwen3_5_9B_qlora", "chunk_gated", distrusting, notices, blocks=4)


def test_a_tree_forks_the_state_with_one_sync_and_keeps_to_its_plan():
    empty_the_card()
    job = ["model.random_weights=true", "model.overrides.num_hidden_layers=4", "gradient_accumulation_steps=8"]
    config = load_config("qwen3_5_9B_qlora", [*job, "device=cuda", "enable_activation_checkpointing=true"])
    model, loss = ThrowawayModel(config), CrossEntropy(config)
    plan, engine = Planner(model, claim_device("cuda")).estimate(config), Engine(model, config)
    work = [work_of(engine.train_step, [rows(16, 1911, 136)], loss) for _ in range(2)][-1]
    assert_plan_holds(Step(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), plan, work))
    assert work is None or work.syncs == 1
