"""Vision towers of their real sizes, before a few blocks of the native decoder."""

import pytest

from tests.cuda.images import image_step
from tests.cuda.steps import assert_plan_holds
from tests.cuda.test_families import GEMMA4


@pytest.mark.parametrize(
    "job",
    [
        "gemma3_4B_lora",
        f"gemma4_E4B_qlora {GEMMA4}",
        f"gemma4_E4B_qlora {GEMMA4} model.image_processor.max_soft_tokens=1120",
        "qwen3_vl_8B_qlora dataset.max_seq_len=256",
        "smolvlm_256M_lora",
    ],
)
def test_a_step_with_images_keeps_to_its_plan(job):
    assert_plan_holds(image_step(*job.split(), "model.overrides.num_hidden_layers=4"))


def test_the_plan_for_a_tower_that_trains_errs_on_the_high_side():
    step = image_step("smolvlm_256M_lora", "lora=null", "model.overrides.num_hidden_layers=4")
    assert step.peak <= step.plan.device.total <= 1.3 * step.peak
