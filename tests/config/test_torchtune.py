# ruff: noqa: E501 (a case to a line)
import dataclasses
import operator
import re

import pytest

from memtune import Data, Model, UserError, load_config
from tests.support.torchtune import write_torchtune_config
from tests.support.training import assert_matches, metrics
from tests.support.vision import make_vision_model

FULL = ["~model.lora_attn_modules", "~model.apply_lora_to_mlp", "~model.lora_rank", "~model.lora_alpha"]

QUANTIZER = "quantizer._component_=torchtune.training.quantization.Int4WeightOnlyQATQuantizer"


@pytest.fixture
def theirs(assets, tmp_path):
    return write_torchtune_config(tmp_path / "theirs.yaml", assets)


def test_a_torchtune_config_runs_as_it_is_and_matches_the_plain_loop(theirs, command, notices):
    assert command("run", "lora_finetune_single_device", "--config", theirs, "model.use_dora=True")[0] == 0
    config = load_config(theirs, ["model.use_dora=True"])
    assert_matches(config)
    assert len(metrics(config)) == 4 and config.lora.use_dora and config.lora.targets == ["q_proj", "o_proj"]
    for key in (
        "tokenizer.path",
        "checkpointer.checkpoint_files",
        "dataset.conversation_style",
        "profiler",
        "log_every",
    ):
        assert key in notices[0]


def test_a_capped_epoch_draws_new_rows(theirs):
    steps = list(Data(load_config(theirs)))
    assert [step.ends_epoch for step in steps] == [False, True] * 2
    assert steps[0].batches[0].lengths != steps[2].batches[0].lengths


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ("model.lora_rank=32 model.quantize_base=True", {"lora.rank": 32, "lora.quantize_base": True, "lora.alpha": 12}),
        ("model.apply_lora_to_mlp=True", {"lora.targets": ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("model=torchtune.models.phi3.qlora_phi3_mini", {"lora.targets": ["qkv_proj", "o_proj"], "lora.quantize_base": True}),
        ("dataset.packed=True tokenizer.max_seq_len=512", {"dataset.packed": True, "dataset.max_seq_len": 512}),
        ("checkpointer.checkpoint_dir=/a=b/007", {"model.source": "/a=b/007", "dataset.packed": False}),
        ("checkpointer=torchtune.training.FullModelMetaCheckpointer checkpointer.checkpoint_dir=/m/original/", {"model.source": "/m"}),
        ("optimizer=bitsandbytes.optim.AdamW8bit", {"optimizer": {"_component_": "bitsandbytes.optim.AdamW8bit", "lr": 1e-3, "eps": 1e-5}}),
        ("lr_scheduler=null clip_grad_norm=inf", {"lr_scheduler": None, "clip_grad_norm": float("inf")}),
        ("profiler.enabled=True", {"profile_step": 8}),
        ("metric_logger=torchtune.training.metric_logging.WandBLogger metric_logger.project=p", {"log_to": ["wandb"]}),
        ("offload_optimizer=disk lora.dropout=0.1 model.source=a/b", {"offload_optimizer": "disk", "model.source": "a/b"}),
        ("dataset={_component_:\ttorchtune.datasets.alpaca_cleaned_dataset}", {"dataset.source": "yahma/alpaca-cleaned", "dataset.train_on_input": True}),
        ("dataset=torchtune.datasets.instruct_dataset ~dataset.conversation_column dataset.column_map.input=q", {"dataset.columns": {"instruction": "q"}}),
        (f"{QUANTIZER} quantizer.groupsize=128", {"quantize_aware": "int4"}),
        (f"{QUANTIZER} quantizer.groupsize=32", {"quantize_aware": "q4_0"}),
        ("dataset.data_files=[a.json,b.json]", {"dataset.mix": [{"source": f"{n}.json", "form": "messages", "split": "train"} for n in "ab"]}),
    ],
)  # fmt: skip
def test_overrides_are_translated_and_a_migrated_config_is_the_same(theirs, command, tmp_path, overrides, wanted):
    overrides = [text.replace("\t", " ") for text in overrides.split(" ")]
    config = load_config(theirs, overrides)
    assert {key: operator.attrgetter(key)(config) for key in wanted} == wanted
    assert command("migrate", theirs, *overrides, "--to", tmp_path / "ours.yaml")[0] == 0
    assert dataclasses.asdict(load_config(tmp_path / "ours.yaml")) == dataclasses.asdict(config)
    assert "_component_: torchtune" not in (tmp_path / "ours.yaml").read_text()


@pytest.mark.parametrize(
    "override",
    [
        "tensor_parallel_dim=2", "model.lora_rnak=4", "teacher_model.size=1", "dataset.filter_fn=f", "dataset=my.builder",
        "loss=torchtune.rlhf.loss.RSOLoss", "model=torchtune.models.mistral.mistral_reward_7b", "lr_scheduler.num_cycles=2",
        "tokenizer.prompt_template=torchtune.data.SummarizeTemplate", "checkpointer.checkpoint_files=[hf_model_0001_0.pt]",
        "checkpointer.adapter_checkpoint=a.pt", "model.lora_attn_modules=[w1]", "dataset.column_map=3",
    ],
)  # fmt: skip
def test_what_cannot_be_translated_is_refused_by_name(theirs, override):
    with pytest.raises(UserError, match=re.escape(override.partition("=")[0])):
        load_config(theirs, [override])


def test_only_a_quantiser_whose_scheme_memtune_has_is_taken(theirs, command):
    with pytest.raises(UserError, match="Int8DynActInt4WeightQATQuantizer cannot be translated"):
        load_config(theirs, [QUANTIZER.replace("Int4WeightOnly", "Int8DynActInt4Weight")])
    with pytest.raises(UserError, match="groupsize=256 cannot be translated"):
        load_config(theirs, [QUANTIZER])
    assert "needs a format to train for" in command("run", "qat_single_device", "--config", "smollm2_135M_full")[2]
    said = command("run", "qat_lora_finetune_distributed", "--config", theirs, QUANTIZER, "quantizer.groupsize=32")[2]
    assert "runs on several devices" in said


def test_validate_says_when_the_model_is_still_to_be_downloaded(theirs, command):
    status, out, error = command("validate", theirs, "checkpointer.checkpoint_dir=/nowhere/model")
    assert status == 0 and "is valid" in out and "nothing was checked against the model" in error


def test_migrate_overwrites_nothing(theirs, command):
    before = theirs.read_text()
    assert command("migrate", theirs, "--to", theirs)[0] == 2 and theirs.read_text() == before
    assert "memtune config already" in command("migrate", "llama3_8B_full")[2]


def test_the_vision_models_three_parts_cover_every_tensor_once(theirs, tmp_path):
    job = [*FULL, "model=torchtune.models.llama3_2_vision.llama3_2_vision_11b"]
    job.append(f"checkpointer.checkpoint_dir={make_vision_model(tmp_path / 'vision', 4)}")
    parts, trained = ("decoder", "encoder", "fusion"), {}
    for part in parts:
        model = Model(load_config(theirs, [*job, *(f"model.{other}_trainable={other == part}" for other in parts)]))
        trained[part] = list(model.trained_names)
    assert sorted(name for names in trained.values() for name in names) == sorted(model.shapes)
    assert "model.language_model.layers.1.mlp.up_proj.weight" in trained["fusion"]
    assert "model.language_model.layers.0.mlp.up_proj.weight" in trained["decoder"]


def test_a_validation_set_and_slices_of_a_file_are_translated(theirs, command, notices, assets):
    held = f"{{_component_: torchtune.datasets.chat_dataset, source: json, data_files: {assets}/chat.jsonl, split: 'train[80%:]'}}"
    job = ["dataset.split=train[:80%]", f"dataset_val={held}", "batch_size_val=2"]
    assert load_config(theirs, job).validation is None and "dataset_val" in notices[0]
    config = load_config(theirs, [*job, "run_val_every_n_steps=3"])
    data = Data(config)
    assert (len(data.training.corpus), len(data.held_out.corpus), config.validation.every_n_steps) == (18, 5, 3)
    assert not [said for said in notices if "also trained on" in said]
    with pytest.raises(UserError, match="dataset_val's train_on_input"):
        load_config(theirs, [*job, "run_val_every_n_steps=3", "dataset_val.train_on_input=True"])
    job += ["run_val_every_n_steps=3", "dataset_val.data_dir=a"]
    assert load_config(theirs, [*job, "dataset.data_dir=a"]).dataset.data_dir == "a"
    with pytest.raises(UserError, match="dataset_val's data_dir"):
        load_config(theirs, [*job, "dataset.data_dir=b"])


@pytest.mark.parametrize(
    ("overrides", "recipe"),
    [
        ([], "lora_finetune"),
        (["loss=torchtune.rlhf.loss.DPOLoss"], "dpo"),
        (["distillation.teacher=a/b"], "knowledge_distillation"),
    ],
)
def test_migrate_names_the_recipe_of_the_configs_method(theirs, command, tmp_path, overrides, recipe):
    output = command("migrate", theirs, *overrides, "--to", tmp_path / "ours.yaml")[1]
    assert output.startswith(f"memtune run {recipe}_single_device ")


def test_eval_takes_other_data_beside_a_torchtune_config(theirs, command, assets):
    builder = "dataset={_component_: torchtune.datasets.chat_dataset, source: a/b, data_dir: c}"
    status, output, error = command("eval", "--config", theirs, builder, f"dataset.source={assets}/chat.jsonl")
    assert status == 0 and "over 23 examples" in output, error
    with pytest.raises(UserError, match="removes nothing"):
        load_config(theirs, ["~dataset.splitt"])
