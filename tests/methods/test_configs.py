import pytest

from memtune import UserError, load_config
from memtune.config import syntax
from tests.support.training import metrics


def test_a_recipe_refuses_another_methods_section_and_takes_the_defaults_of_its_own(bench, command, files):
    pairs = f"dataset.source={files}/pairs.jsonl"
    for recipe in ("full_finetune_single_device", "grpo_single_device"):
        status, _, error = command("run", recipe, *bench.arguments("preference.beta=0.2"))
        assert (
            status == 2 and "has a preference section, which this recipe would ignore. Run dpo_single_device" in error
        )
    assert "has no lora section" in command("run", "lora_dpo_single_device", *bench.arguments(pairs))[2]
    assert command("run", "dpo_single_device", *bench.arguments(pairs))[0] == 0
    assert metrics(load_config(bench.folder / f"run-{bench.count}/config.yaml"))[0]["loss"] == pytest.approx(
        0.6931, abs=1e-4
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["preference.beta=1", "grpo.beta=1"], "sections for preference and grpo"),
        (["distillation.ratio=0.5"], "No teacher is set"),
        (["distillation.teacher=a", "distillation.ratio=2"], "at most 1"),
        (["grpo.reward_weights=[1,2]"], "Give one for each"),
        (["grpo.generations=1"], "at least 2"),
        (["classification.task=reward", "classification.labels=[a,b]"], "has no labels"),
        (["preference.beta=1", "dataset.train_on_input=true"], "no meaning beside a preference section"),
    ],
)
def test_settings_that_cannot_work_are_refused(bench, overrides, message):
    with pytest.raises(UserError, match=message):
        bench.config(*overrides)


def test_a_setting_of_another_preference_loss_says_that_it_does_nothing(bench, notices):
    bench.config("preference.gamma=1")
    assert notices == ["preference.gamma does nothing with preference.loss=dpo."]


def checkpointer(folder):
    return {
        "_component_": "torchtune.training.FullModelHFCheckpointer",
        "checkpoint_dir": str(folder),
        "model_type": "LLAMA3",
    }


def test_torchtunes_dpo_and_distillation_configs_run_under_its_recipe_names(assets, command, files, tmp_path):
    common = {
        "checkpointer": checkpointer(assets / "untied"),
        "max_steps_per_epoch": 2,
        "device": "cpu",
        "compile": False,
    }
    model = {"_component_": "torchtune.models.llama3.lora_llama3_8b", "lora_attn_modules": ["q_proj"]}
    data = {
        "source": "json",
        "data_files": str(files / "pairs.jsonl"),
        "_component_": "torchtune.datasets.preference_dataset",
    }
    dpo = {
        "loss": {"_component_": "torchtune.rlhf.loss.DPOLoss", "beta": 0.05},
        "ref_checkpointer": common["checkpointer"].copy(),
    }
    distillation = {
        "dataset": data | {"_component_": "torchtune.datasets.chat_dataset", "data_files": str(assets / "chat.jsonl")},
        "teacher_model": {"_component_": "torchtune.models.llama3.llama3_70b"},
        "teacher_checkpointer": checkpointer(files / "teacher"),
        "kd_loss": {"_component_": "torchtune.modules.loss.ForwardKLWithChunkedOutputLoss"},
        "kd_ratio": 0.25,
    }
    for name, own in {"lora_dpo": dpo, "knowledge_distillation": distillation}.items():
        (tmp_path / "theirs.yaml").write_text(syntax.dump(common | {"model": model, "dataset": data} | own))
        status, _, error = command(
            "run", f"{name}_single_device", "--config", tmp_path / "theirs.yaml", f"output_dir={tmp_path / name}"
        )
        assert status == 0, error
    preference, taught = (
        load_config(tmp_path / name / "config.yaml") for name in ("lora_dpo", "knowledge_distillation")
    )
    assert (preference.preference.beta, preference.preference.reference, taught.distillation.ratio) == (
        0.05,
        None,
        0.25,
    )
