"""As a notebook uses memtune."""

import gc
import json
import os
import shutil
import signal
import sys

import pytest
import torch

import memtune
from memtune import Engine, UserError, load_config
from memtune.reporting.log import read_metrics
from tests.support.stopping import files_in
from tests.support.tiny import CHATML, WORDS, exchange, make_model, make_tokenizer, write_rows
from tests.support.training import exported, metrics


@pytest.fixture
def train(assets, tmp_path):
    def run(overrides=(), **options):
        return memtune.train(assets / "base.yaml", {"output_dir": tmp_path / "run", **dict(overrides)}, **options)

    return run


@pytest.fixture
def rows(assets):
    return [json.loads(line) for line in (assets / "chat.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{}, {"lora.rank": 2}], ids=["full", "lora"])
def test_train_on_rows_gives_the_recipes_result_on_a_file_and_leaves_no_engine_behind(bench, train, rows, mode):
    gc.collect()
    engines = [item for item in gc.get_objects() if type(item) is Engine]
    folder = train({"optimizer.lr": 1e-2, "dataset.source": "demo", **mode}, rows=rows)
    assert folder == bench.folder / "run" and [item for item in gc.get_objects() if type(item) is Engine] == engines
    expected = bench.train("optimizer.lr=1e-2", *(f"{key}={value}" for key, value in mode.items()))
    torch.testing.assert_close(exported(load_config(folder / "config.yaml")), exported(expected), atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_on_rows_resumes_with_the_same_rows_and_never_passes_for_one_on_the_configs_data(
    bench, train, rows, command
):
    folder = train({"max_steps": 2, "save_every_n_steps": 2}, rows=rows)
    assert "rows from Python" in (folder / "model/README.md").read_text()
    status, _, error = command("eval", folder)
    assert status == 2 and "dataset.source=FILE" in error
    with pytest.raises(UserError, match="content of the data"):
        train({"resume_from_checkpoint": True}, rows=rows[1:])
    train({"resume_from_checkpoint": True}, rows=rows)
    assert [line["loss"] for line in read_metrics(folder)] == [line["loss"] for line in metrics(bench.train())]


@pytest.mark.slow
def test_running_a_cell_again_replaces_the_run_keeps_the_users_files_and_repeats_the_notices(train, notices):
    folder = train({"save_every_n_steps": 2, "profile_step": 1, "offload_optimizer": "host"})
    (folder / "checkpoints/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="overwrite=true"):
        train()
    train({"overwrite": True, "max_steps": 2, "lora.rank": 2, "offload_optimizer": "host"})
    assert {path.name for path in folder.glob("[!.]*")} == {
        "adapter",
        "config.yaml",
        "metrics.jsonl",
        "row_keys.npz",
        "checkpoints",
        "run.json",
        "recipe-from-step-1.py",
    }
    assert len(read_metrics(folder)) == 2 and sorted(os.listdir(folder / "checkpoints")) == ["notes.txt", "step-2"]
    assert not list(folder.glob("checkpoints/step-2/rank-0/head*"))  # it is the adapter's, and not the old run's
    assert not (folder / ".replaced").exists()
    with pytest.raises(UserError, match="holds another run"):
        memtune.train(folder / "config.yaml")
    assert len([said for said in notices if "saves nothing" in said]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dataset.source": "gone.jsonl"}, "does not exist"),
        ({"model.source": "RUN/model"}, "is read from"),
        ({"dataset.source": "RUN/model/rows.jsonl"}, "would remove"),
        ({"dataset.chat_template": "RUN/model/chat_template.jinja"}, "would remove"),
        ({"model.overrides.intermediate_size": 7}, "do not fit"),
    ],
)
@pytest.mark.breadth(keep="overrides2")
def test_a_run_that_cannot_start_overwrites_nothing(train, assets, overrides, message):
    folder = train()
    shutil.copy(assets / "chat.jsonl", folder / "model/rows.jsonl")
    before = files_in(folder)
    with pytest.raises(UserError, match=message):
        train(
            {"overwrite": True}
            | {key: json.loads(json.dumps(value).replace("RUN", str(folder))) for key, value in overrides.items()}
        )
    assert files_in(folder) == before


def test_a_run_that_fails_at_its_first_step_puts_the_old_one_back(train, monkeypatch):
    folder = train({"save_every_n_steps": 2})
    before = files_in(folder)
    monkeypatch.setattr(Engine, "train_step", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train({"overwrite": True, "lora.rank": 2})
    assert files_in(folder) == before and not (folder / ".replaced").exists()


@pytest.mark.parametrize("name", ["model/weights.bin", "config.yaml"])
def test_overwrite_never_removes_what_memtune_did_not_write(train, tmp_path, name):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    (tmp_path / "run" / name).write_text("precious")
    with pytest.raises(UserError, match="Choose another"):
        train({"overwrite": True})
    assert (tmp_path / "run" / name).read_text() == "precious"


def test_a_resume_wins_over_overwrite(train, notices):
    job = {"overwrite": True, "resume_from_checkpoint": True, "save_every_n_steps": 2}
    first = read_metrics(train(job | {"max_steps": 2}))
    assert read_metrics(train(job))[:2] == first and any("overwrite does nothing" in said for said in notices)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
@pytest.mark.breadth
def test_a_run_reports_its_own_peak_and_not_an_earlier_one(train):
    before = read_metrics(train())[-1]["peak_memory_bytes"]
    torch.ones(1 << 29, dtype=torch.uint8)
    assert read_metrics(train({"overwrite": True}))[-1]["peak_memory_bytes"] < before + (1 << 28)


def test_a_second_interrupt_in_a_notebook_ends_the_run_and_not_the_kernel(train, monkeypatch):
    def interrupted(*_, **__):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    monkeypatch.delattr(os, "_exit")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "train_step", interrupted)
        train()
    assert len(read_metrics(train())) == 4


def shout(row):
    return {"messages": exchange(row["question"].upper(), row["answer"])}


def test_a_transform_and_a_chat_templates_variables_follow_the_run_to_eval_and_generate(
    train, tmp_path, command, monkeypatch
):
    source = make_model(tmp_path / "source", template="{{ greeting }}" + CHATML)
    job = {"model.source": source, "dataset.transform": shout, "dataset.chat_template_kwargs": {"greeting": "one two"}}
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": word, "answer": "blue"} for word in WORDS])
    folder = train(job | {"validation": {"share": 0.2}, "dataset.source": rows})
    assert json.loads(command("eval", folder, "--json")[1])["loss"] == pytest.approx(
        read_metrics(folder)[-1]["val_loss"]
    )
    prompts = []
    monkeypatch.setattr(
        "memtune.engine.engine.write_answers", lambda _, request, *__: prompts.extend(request.prompts) or [[1]]
    )
    assert command("generate", folder, "tea")[0] == 0
    assert make_tokenizer().decode(prompts[0]).startswith("one two<|im_start|>")
    assert "user\nTEA<|im_end|>" in make_tokenizer().decode(prompts[0])


@pytest.mark.slow
@pytest.mark.needs("mlflow")
def test_mlflow_gets_every_step_in_one_run_across_a_resume(train, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://")
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI"):
        train({"log_to": "mlflow"})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    job = {"log_to": "mlflow", "save_every_n_steps": 2, "resume_from_checkpoint": True}
    train(job | {"max_steps": 2})
    folder = train(job)
    (run,) = mlflow.search_runs(output_format="list")
    history = sorted(
        (point.step, point.value) for point in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    )
    assert history == [(line["step"], line["loss"]) for line in read_metrics(folder)] and len(history) == 4
    assert (run.info.status, run.info.run_name, run.data.params["dataset.max_seq_len"]) == ("FINISHED", "run", "128")
    monkeypatch.setattr(Engine, "train_step", lambda *_, **__: 1 / 0)
    with (
        mlflow.start_run(experiment_id=(experiment := mlflow.create_experiment("mine"))),
        pytest.raises(ZeroDivisionError),
    ):
        train({"log_to": "mlflow", "output_dir": tmp_path / "other/run"})
    assert [run.info.status for run in mlflow.search_runs([experiment], "run_name = 'run'", output_format="list")] == [
        "FAILED"
    ]
