import contextlib
import io
import json
import os
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from memtune import Data, load_config
from memtune.cli import COMMANDS
from memtune.config import catalog, to_yaml
from memtune.config.draft import Draft
from memtune.config.schema import ModelConfig
from memtune.hub.description import read_settings
from memtune.methods.recipes import recipe_name
from memtune.models.kernels import attention
from memtune.reporting.log import read_metrics
from memtune.runtime.checksums import write_checksums
from tests.support.compiled import traced_only
from tests.support.tiny import exchange, make_model, write_rows
from tests.support.training import LORA

ROOT = Path(__file__).parents[2]


def test_the_quick_commands_do_not_import_torch(tmp_path):
    calls = [
        ["--help"],
        ["ls"],
        ["cp", "llama3_8B_lowmem"],
        ["cat", "llama3_8B_lowmem"],
        *([name, "--help"] for name in COMMANDS),
    ]
    script = (
        "import contextlib, sys\nfrom memtune.cli import main\n"
        f"for call in {calls}:\n    with contextlib.suppress(SystemExit): main(call)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert "offload_optimizer: host" in done.stdout and "source: meta-llama" in done.stdout
    assert (tmp_path / "llama3_8B_lowmem.yaml").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rum", "Did you mean 'run'"),
        ("run full_finetune_single_devic --config smollm2_135M_full", "Did you mean 'full_finetune_single_device'"),
        ("run full_finetune_single_device --config llama3_8b_lowmen", "Did you mean 'llama3_8B_lowmem'"),
        ("run full_finetune_single_device --config smollm2_135M_lora", "Run lora_finetune_single_device"),
        ("run lora_finetune_single_device --config smollm2_135M_full", "lora.rank=16"),
        ("run full_finetune_distributed --config smollm2_135M_full", "--nproc_per_node"),
        (
            "run --nproc_per_node 2 full_finetune_single_device --config smollm2_135M_full",
            "Run full_finetune_distributed",
        ),
        ("run full_finetune_single_device --config smollm2_135M_full device=cuda:99", "sees"),
        ("validate smollm2_135M_full optimizer.betas=[2,2]", "betas"),
        ("validate --config smollm2_135M_lora lora.targets=[nothing]", "matches nothing"),
        ("cp smollm2_135M_full pyproject.toml", "--force"),
        ("generate ./nowhere hello", "neither a folder"),
        ("export tests --to nowhere", "is not a run"),
        ("generate tests one --prompt two", "two prompts"),
        ("download tests --output-dir nowhere", "already"),
        ("eval tests lora.rank=2", "evaluated as it is"),
        ("report tests", "no steps"),
        ("plan --config smollm2_135M_full --budget big", "such as 24GiB"),
    ],
)
def test_a_users_mistake_is_one_line_with_status_2(command, arguments, message):
    status, _, error = command(*arguments.split())
    assert status == 2 and message in error and error.count("\n") == 1


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.delattr("memtune.hub.download._download")


def representative_configs():
    """Configs that differ only in their numbers train alike. These have each family, and each mix of other settings."""
    chosen, families, mixes = [], set(), set()
    for name, path in catalog.configs().items():
        (draft := Draft()).add_file(path)
        family = read_settings(ModelConfig(draft.values["model"].pop("source")), shape_only=True)["model_type"]
        mix = re.sub(r": [\d.e-]+", "", json.dumps(draft.values, sort_keys=True))
        if family not in families or mix not in mixes:
            chosen.append(name)
        families, mixes = families | {family}, mixes | {mix}
    return chosen


@pytest.mark.slow
@pytest.mark.parametrize("name", representative_configs())
@pytest.mark.breadth(keep="^llama3_8B_")
def test_each_kind_of_built_in_config_trains_with_no_download(command, offline, tmp_path, name):
    small = {"num_hidden_layers": 1, "hidden_size": 192, "intermediate_size": 64, "num_attention_heads": 4}
    small |= {"num_key_value_heads": 2, "vocab_size": 256, "pad_token_id": 0}
    if "vision" in name:
        tower = {"hidden_size": 16, "intermediate_size": 16, "image_size": 28, "vision_output_dim": 96}
        small = {"text_config": small, "vision_config": tower}
    if "_vl_" in name:  # its positions are split over heads of 128
        small |= {"hidden_size": 512, "vision_config": {"depth": 1}}
    if "A3B" in name:
        small["moe_intermediate_size"] = small.pop("intermediate_size")
    if "glm" in name:  # its first block has no experts
        small |= {"num_hidden_layers": 2, "num_key_value_heads": 4, "moe_intermediate_size": 64}
    config = load_config(name)
    job = ["--config", name, "model.random_weights=true", "dataset.source=synthetic"]
    job.append(f"model.overrides={json.dumps(small)}")
    if config.distillation:
        job.append(f"distillation.teacher_overrides={json.dumps(small)}")
    if config.grpo:
        job += ["grpo.max_new_tokens=4", "grpo.tools=[]", "grpo.mask_cut_off=false"]  # tools need a tokenizer
        job.append("dataset.transform=null")
    assert command("validate", *job)[0] == 0
    job += ["dataset.max_seq_len=16", "max_steps=2", "compile=false", f"output_dir={tmp_path}"]
    assert command("run", recipe_name(config), *job)[0] == 0
    assert read_metrics(tmp_path)[-1]["step"] == 2


@pytest.mark.slow
@pytest.mark.needs("hatchling")
def test_an_edited_copy_of_the_recipe_runs_from_a_wheel_outside_the_checkout(bench, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")

    def memtune(*arguments):
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
        return subprocess.check_output([sys.executable, "-m", "memtune", *arguments], **options)

    memtune("cp", "full_finetune_single_device", "my.py")
    edit = "mine=__import__('beside').N)\n            print(__import__('memtune').__file__)"
    edited = (tmp_path / "my.py").read_text().replace("val_loss=val_loss)", f"val_loss=val_loss, {edit}")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/my.py").write_text(edited)
    (tmp_path / "mine/beside.py").write_text("N = 7")
    assert str(tmp_path / "site") in memtune(
        "run", "mine/my.py", *bench.arguments("dataset.source=demo", "dataset.max_seq_len=256")
    )
    assert read_metrics(tmp_path / "run-1")[-1]["mine"] == 7
    assert "llama3_8B_lowmem" in memtune("ls")


@pytest.mark.slow
@pytest.mark.parametrize("mode", [[], [*LORA, "lora.targets=[all-linear,lm_head]"]], ids=["full", "lora"])
def test_a_trained_model_gives_its_answer_and_stops(bench, command, tmp_path, mode, monkeypatch):
    data = write_rows(tmp_path / "one.jsonl", [{"messages": exchange("tea", "sky blue")}])
    run = bench.train(*mode, f"dataset.source={data}", "max_steps=30", "optimizer.lr=1e-2").output_dir
    assert command("generate", run, "tea")[:2] == (0, "sky blue\n")
    monkeypatch.setattr(sys, "stdin", io.StringIO("tea\ntea\n"))
    assert command("generate", run, "--max-new-tokens", 9)[1].startswith("sky blue\n")
    command("export", run, "--to", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(exchange("tea", "")[:1], add_generation_prompt=True, return_tensors="pt")
    answer = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(answer[0]).endswith("assistant\nsky blue<|im_end|>")


def test_preview_marks_the_trained_tokens_and_gives_json_in_file_order(bench, command):
    shown = command("preview", *bench.arguments())[1]
    assert "assistant\n«" in shown and "<|im_end|>»\n" in shown and "% full" in shown and "###" in shown
    lines = [json.loads(line) for line in command("preview", *bench.arguments(), "--json")[1].splitlines()]
    assert command("preview", *bench.arguments(), "--json", "--examples", 2)[1].count("\n") == 2
    tokenizer, rows = Data(bench.config()).tokenizer, (bench.assets / "chat.jsonl").read_text().splitlines()
    for line, row in zip(lines, map(json.loads, rows), strict=True):
        assert line["input_ids"] == tokenizer.apply_chat_template(row["messages"], return_dict=False)
        trained = [token for token, label in zip(line["input_ids"], line["labels"], strict=True) if label == token]
        assert tokenizer.decode(trained) == row["messages"][1]["content"] + "<|im_end|>"


def test_a_report_is_self_contained_and_shows_what_differs(bench, command, tmp_path):
    runs = [
        bench.train(*overrides).output_dir
        for overrides in ([], ["optimizer.lr=0.5e-3", "dataset.system_prompt=<script>"])
    ]
    assert command("report", *runs, "--to", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 5 and "optimizer.lr" in page and "batch_size" not in page
    for colour in ("#0072b2", "#d55e00"):  # each run has a curve in each chart
        assert page.count(f"fill: none; stroke: {colour}") == 5
    references = re.findall(r'(?:href="|url\()(.)', page)
    assert "<script" not in page and "src=" not in page and set(references) == {"#"}


@pytest.mark.slow
def test_doctor_passes_here_and_fails_when_a_saver_is_wrong(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    status, out, _ = command("doctor", "--only", "disk")
    assert status == 0 and out.count("  ok ") == 2 and "torch 2." in out and not list(tmp_path.iterdir())
    monkeypatch.setattr("memtune.engine.store.DiskStore._read", lambda self, offset, chunk, ready: chunk.zero_())
    assert command("doctor", "--only", "offload_optimizer=disk")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("only", ["lora.rank=4 lora", "dtype=bf16 optimizer.lr=0.5 optimizer_in", "gemma", "kernel"])
@pytest.mark.breadth(keep="rank")
def test_doctor_checks_adapters_and_compiled_code_and_writes_what_it_prints(command, monkeypatch, tmp_path, only):
    monkeypatch.chdir(tmp_path)
    with contextlib.nullcontext() if "bf16" in only else traced_only():
        status, out, _ = command("doctor", "--device=cpu", "--only", only, "--report", "report.txt")
    assert status == 0 and "  ok " in out and " 0 failed" in out and Path("report.txt").read_text() == out


def test_doctor_fails_when_attention_gives_its_queries_no_gradient(command, monkeypatch):
    def attend(q, *rest, **options):
        return attention.attend(q.detach() + 0 * q if q.dtype == torch.bfloat16 else q, *rest, **options)

    monkeypatch.setattr("memtune.models.kernels.twins.attend", attend)
    status, out, _ = command("doctor", "--device=cpu", "--only", "kernel: attention")
    assert status == 1 and out.count("FAILED  1.0e+00") == 5


@pytest.mark.falls_back
def test_doctor_fails_when_compiled_code_ran_uncompiled(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with torch.compiler.set_stance("force_eager"):
        status, out, _ = command("doctor", "--device=cpu", "--only", "gemma")
    assert status == 1 and "FAILED  it ran uncompiled" in out


def test_a_report_that_is_cut_off_or_out_of_time_holds_what_was_found(command, monkeypatch, tmp_path):
    def second_is_interrupted(overrides, device):
        if "weights" in overrides:
            raise KeyboardInterrupt
        return "ok", "1.0e-07"

    monkeypatch.setattr("memtune.doctor.checks.run_check", second_is_interrupted)
    report = ["doctor", "--device=cpu", "--only", "disk", "--report", tmp_path / "report.txt"]
    assert command(*report)[0] == 130
    assert (tmp_path / "report.txt").read_text().endswith("ok      1.0e-07  offload_optimizer=disk\n")
    monkeypatch.setattr("memtune.doctor.checks.run_check", lambda *_: time.sleep(600))
    monkeypatch.setattr("memtune.cli.doctor._CHECKS_END", 1)
    assert command(*report)[1].count("skipped out of time") == 2
    status, _, error = command("doctor", "--report", tmp_path / "no/folder.txt")
    assert status == 2 and "Cannot write" in error


def test_a_result_opens_where_its_optimizer_is_missing(bench, command, tmp_path, monkeypatch):
    run = Path(bench.train("save_every_n_steps=4").output_dir)
    for path in run.rglob("config.yaml"):
        path.write_text(path.read_text().replace("memtune.optim.AdamW", "private.Optimizer"))
    write_checksums(run / "checkpoints/step-4", run.glob("checkpoints/step-4/*.yaml"))  # as if it had been saved so
    for number, source in enumerate((run, run / "checkpoints/step-4")):
        assert command("export", source, "--to", tmp_path / f"out-{number}")[0] == 0
        assert "perplexity" in command("eval", source, f"dataset.source={bench.assets}/chat.jsonl")[1]
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert "current folder" in command("export", run, "--to", ".")[2]


@pytest.mark.parametrize("name", ["plan", "validate", "run full_finetune_single_device"])
def test_a_device_that_cannot_train_is_refused_by_every_command(bench, command, name):
    assert "device=mps is not supported" in command(*name.split(), *bench.arguments("device=mps"))[2]


@pytest.mark.parametrize("name", ["plan", "preview", "run full_finetune_single_device"])
def test_an_encoder_is_refused_as_one(bench, command, tmp_path, name):
    (tmp_path / "config.json").write_text('{"model_type": "bert", "architectures": ["BertForMaskedLM"]}')
    assert "Encoders are not supported" in command(*name.split(), *bench.arguments(f"model.source={tmp_path}"))[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plan", "preview"])
def test_a_bridged_model_brings_no_warnings_of_other_libraries(bench, tmp_path, name):
    arguments = bench.arguments(f"model.source={make_model(tmp_path / 'model', 'gpt2')}")
    done = subprocess.run(
        [sys.executable, "-m", "memtune", name, *arguments], capture_output=True, text=True, check=True
    )
    assert not re.search("torchao|eprecat|Warning", done.stderr)


@pytest.mark.parametrize("name", ["llama3_8B_grpo", "llama3_8B_offload", "qwen2_5_vl_7B_qlora", "smollm2_135M_dpo"])
def test_a_copied_config_has_every_setting_with_a_comment_and_loads_the_same(command, tmp_path, name):
    assert command("cp", name, tmp_path / f"{name}.yaml")[0] == 0
    text = (tmp_path / f"{name}.yaml").read_text()
    assert "extends" not in text and "  # Hub id or folder of a Hugging Face model.\n  source: " in text
    assert to_yaml(load_config(tmp_path / f"{name}.yaml")) == to_yaml(load_config(name))


@pytest.mark.parametrize(
    ("habit", "status", "said"),
    [
        ("loss=torchtune.modules.loss.CEWithChunkedOutputLoss", 0, "always chunked"),
        ("log_every_n_steps=1", 0, "every step is logged"),
        ("checkpointer.checkpoint_dir=/a", 2, "set with model.source"),
        ("checkpointer.output_dir=/a", 2, "set with output_dir"),
        ("optimizer.learning_rate=1e-5", 2, "set with optimizer.lr"),
        ("model.lora_rank=4", 2, "set with lora.rank"),
    ],
)
def test_a_habit_from_torchtune_is_accepted_or_answered_with_memtunes_key(command, habit, status, said):
    ended, _, error = command("validate", "smollm2_135M_full", habit)
    assert ended == status and said in error
