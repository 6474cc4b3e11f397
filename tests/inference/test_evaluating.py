"""`eval --metric`, `generate --input`, and scores in a run's validation."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from memtune import Data, Run, UserError
from memtune.checkpoint.runs import list_checkpoints
from memtune.errors import RunFailed
from memtune.reporting.log import SAMPLES_FILE, read_lines
from memtune.run.validation import validation_metrics
from tests.support import on_ranks as checks
from tests.support.answers import greedy_answer
from tests.support.processes import on_ranks
from tests.support.tiny import exchange, write_rows
from tests.support.training import LORA, SGD, metrics, stock_model

QUESTIONS = ["sky colour", "tea", "one two one two one two", "blue"]
SCORED = ["validation.share=0.2", "validation.max_new_tokens=4", "validation.every_n_steps=1"]


def stock_answers(folder, conversations, tokens=5):
    model, tokenizer = stock_model(folder), AutoTokenizer.from_pretrained(folder)
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    prompts = [tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"] for turns in conversations]
    return [
        tokenizer.decode([t for t in greedy_answer(model, ids, tokens, stops) if t not in stops]) for ids in prompts
    ]


def asked(questions):
    return [[{"role": "user", "content": question}] for question in questions]


def metric_file(folder, body):
    (folder / "mine.py").write_text(f"def mine(answer, row):\n    {body}\n")
    return f"{folder}/mine.py:mine"


def evaluate(command, *arguments):
    status, output, error = command("eval", *arguments, "--json", "--max-new-tokens", 5)
    assert status == 0, error
    return json.loads(output)


@pytest.mark.parametrize("method", [[], LORA], ids=["full", "lora"])
def test_eval_scores_the_answers_that_transformers_gives_before_and_after_tuning(bench, command, tmp_path, method):
    run = bench.train(*method, "optimizer.lr=0.02").output_dir
    command("export", run, "--to", tmp_path / "merged")
    tuned, base = (stock_answers(folder, asked(QUESTIONS)) for folder in (tmp_path / "merged", bench.assets / "untied"))
    assert tuned != base
    references = [tuned[0], "no", tuned[2], tuned[3]]
    rows = [
        {"question": q, "answer": a, "points": n} for n, (q, a) in enumerate(zip(QUESTIONS, references, strict=True))
    ]
    data, mine = (
        f"dataset.source={write_rows(tmp_path / 'test.jsonl', rows)}",
        metric_file(tmp_path, "return row['points']"),
    )
    options = ["--metric", "exact_match", "--metric", mine, "--against-base", "--predictions", tmp_path / "out.jsonl"]
    figures, lines = evaluate(command, run, data, *options), read_lines(tmp_path / "out.jsonl")
    assert [(line["answer"], line["base"]["answer"], line["mine"]) for line in lines] == list(
        zip(tuned, base, range(4), strict=True)
    )
    assert (figures["exact_match"], figures["mine"], figures["examples"]) == (0.75, 1.5, 4)
    assert figures["intervals"]["exact_match"] == pytest.approx([0.3006, 0.9544], abs=1e-4)
    before = evaluate(command, bench.assets / "untied", data, "dtype=fp32", "compile=false", "--metric", "exact_match")
    assert (figures["base"]["loss"], figures["base"]["exact_match"]) == pytest.approx(
        (before["loss"], before["exact_match"])
    )


def prompts_for(bench, rows, *overrides, **options):
    data = Data(bench.config(*overrides), rows=rows, **options)
    return [(data.tokenizer.decode(prompt.ids), prompt.row) for prompt in data.prompts(data.held_out or data.training)]


def test_a_prompt_is_what_training_put_before_the_last_answer(bench):
    rows = [{"messages": [*exchange("a", "b"), *exchange("c", "d")]}, {"prompt": "sky is", "completion": " blue"}]
    chat, plain = prompts_for(bench, rows, "dataset.system_prompt=S", "dataset.train_on_input=true")
    turns = "system\nS", "user\na", "assistant\nb", "user\nc"
    assert chat == (
        "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n",
        rows[0] | {"reference": "d"},
    )
    assert plain == ("<s>sky is", rows[1] | {"reference": " blue"})


def test_a_metric_gets_the_columns_that_a_template_or_a_transform_used(bench, tmp_path):
    (tmp_path / "edit.py").write_text(
        "def edit(row):\n    return row['n'] and {'subject': row['text'], 'answer': 'x'} or None\n"
    )
    rows = [{"text": "left out", "n": 0}, {"text": "sky", "n": 1}]
    ((prompt, row),) = prompts_for(
        bench, rows, f"dataset.transform={tmp_path}/edit.py:edit", "dataset.template={question: 'On {subject}'}"
    )
    assert "On sky" in prompt and row == rows[1] | {"question": "On sky", "answer": "x", "reference": "x"}


def test_a_row_that_is_too_long_to_train_on_is_still_scored_and_a_share_scores_only_its_own(bench):
    rows = [{"question": "one " * count, "answer": str(count)} for count in (1, 500, 2, 3, 4)]
    assert [row["reference"] for _, row in prompts_for(bench, rows)] == ["1", "500", "2", "3", "4"]
    data = Data(bench.config("validation.share=0.5"), rows=rows)
    held_out = [data.held_out.corpus[index] for index in range(2)]
    assert [prompt.ids for prompt in data.prompts(data.held_out)] == [
        ids[: (labels >= 0).argmax()].tolist() for ids, labels in held_out
    ]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "a", "answer": "b"}, ["--metric", "exact"], "Did you mean 'exact_match'"),
        (
            {"question": "a", "answer": "b"},
            ["--metric", "number"],
            "line 1: its answer does not end with a plain number",
        ),
        ({"question": "a", "answer": "b"}, ["--metric", "json"], "line 1: its answer is not JSON"),
        ({"question": "a", "answer": "b"}, ["--metric", "math:sqrt"], "A reward takes (answer, row)"),
        ({"question": "a", "answer": "b"}, ["--predictions", "test.jsonl"], "which is being read"),
        ({"question": "a", "answer": "b"}, ["--against-base"], "does not say which model it was tuned from"),
        ({"text": "a b"}, ["--metric", "contains"], "line 1 cannot be scored: it is plain text"),
    ],
)
def test_eval_refuses_what_it_cannot_score(assets, command, tmp_path, monkeypatch, row, options, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "test.jsonl", [row])
    status, _, error = command("eval", assets / "tied", "dataset.source=test.jsonl", *options)
    assert status == 2 and message in error


@pytest.mark.parametrize(
    ("body", "message"), [("return row['gone']", "raised KeyError"), ("return float('nan')", "returned nan")]
)
def test_a_failing_metric_is_named_with_its_row_and_the_answers_are_kept(assets, command, tmp_path, body, message):
    options = ["--metric", metric_file(tmp_path, body), "--predictions", tmp_path / "out.jsonl", "--max-new-tokens", 2]
    status, _, error = command("eval", "--config", assets / "base.yaml", *options)
    assert (
        status == 1 and f"chat.jsonl, line 1, mine {message}" in error and len(read_lines(tmp_path / "out.jsonl")) == 23
    )


def test_generate_answers_a_file_of_prompts_in_any_form_in_order(bench, command, tmp_path):
    run, target = bench.train("dataset.system_prompt=Say tea.").output_dir, tmp_path / "new/answers.jsonl"
    longer = [*exchange("sky", "blue"), {"role": "user", "content": "why"}]
    rows = [
        {"prompt": "sky colour", "id": 7},
        "tea",
        {"instruction": "blue"},
        {"question": "one", "answer": "two"},
        {"messages": longer},
    ]
    options = ["--output", target, "--max-new-tokens", 5]
    assert command("generate", run, "--input", write_rows(tmp_path / "prompts.jsonl", rows), *options)[0] == 0
    lines, expected = (
        read_lines(target),
        stock_answers(Path(run, "model"), [*asked(["sky colour", "tea", "blue", "one"]), longer]),
    )
    assert [line["answer"] for line in lines] == expected and (lines[0]["id"], lines[3]["reference"]) == (7, "two")
    for name, text in {
        "prompts.txt": "sky colour\r\n\r\ntea\r\n",
        "prompts.csv": "id,Text\n1,sky colour\n2,tea\n",
    }.items():
        (tmp_path / name).write_text(text)
        target.unlink()
        assert command("generate", run, "--input", tmp_path / name, *options)[0] == 0
        assert [line["answer"] for line in read_lines(target)] == expected[:2]


def test_generate_reads_prompts_with_the_runs_columns_and_template(bench, command, tmp_path):
    rows = write_rows(tmp_path / "train.jsonl", [{"body": "sky", "label": "blue"}] * 4)
    run = bench.train(
        f"dataset.source={rows}", "dataset.template={question: 'On {body}', answer: '{label}'}"
    ).output_dir
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"body": "tea"}, {"prompt": "On tea"}])
    assert (
        command("generate", run, "--input", prompts, "--output", tmp_path / "out.jsonl", "--max-new-tokens", 5)[0] == 0
    )
    assert [line["answer"] for line in read_lines(tmp_path / "out.jsonl")] == stock_answers(
        Path(run, "model"), asked(["On tea"] * 2)
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [([], "has no prompts"), ([{"prompt": "a"}, {"topic": "b"}], "line 2: its columns are 'topic'")],
)
def test_generate_names_a_bad_row_before_it_loads_the_model(assets, command, tmp_path, rows, message):
    status, _, error = command(
        "generate", assets / "tied", "--input", write_rows(tmp_path / "a.jsonl", rows), "--output", tmp_path / "b"
    )
    assert status == 2 and message in error and not (tmp_path / "b").exists()


def test_validation_logs_scores_and_samples_from_step_0_and_leaves_training_as_it_was(bench, command, tmp_path):
    mine = metric_file(tmp_path, "return len(answer)")
    scored = bench.train(
        *SCORED,
        *LORA,
        "lora.dropout=0.2",
        f"validation.metrics=[{mine}]",
        "validation.samples=2",
        "validation.at_start=true",
    )
    start, *steps = metrics(scored)
    assert start.keys() == {"step", "val_loss", "val_mine"} and start["step"] == 0
    assert [line["loss"] for line in steps] == [
        line["loss"] for line in metrics(bench.train(*SCORED, *LORA, "lora.dropout=0.2"))
    ]
    figures = json.loads(
        command("eval", scored.output_dir, "--metric", mine, "--max-new-tokens", 4, "--against-base", "--json")[1]
    )
    assert (figures["mine"], figures["base"]["mine"]) == (steps[-1]["val_mine"], start["val_mine"])
    assert figures["base"]["loss"] == pytest.approx(start["val_loss"])
    samples = read_lines(Path(scored.output_dir, SAMPLES_FILE))
    assert [sample["step"] for sample in samples] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    page = Path(command("report", scored.output_dir)[1].strip()).read_text()
    assert all(
        text in page for text in ("Validation mine", "before training", "answer at step 4", samples[0]["question"])
    )


def peaking_metric(folder):
    """It is tried once, and then called for five rows at each step. It is highest at step 2."""
    (folder / "peak.py").write_text(
        "calls = [0]\ndef peak(answer, row):\n    calls[0] += 1\n    return 7 <= calls[0] <= 11\n"
    )
    return f"validation.metrics=[{folder}/peak.py:peak]"


def test_the_first_metric_chooses_the_best_step_unless_the_loss_is_named(bench, tmp_path, capsys):
    job = [*SCORED, peaking_metric(tmp_path), "validation.keep_best=true", "keep_last_n_checkpoints=1"]
    assert list(list_checkpoints(Path(bench.train(*job).output_dir))) == [2]
    assert "Best validation peak: 1.0000, at step 2." in capsys.readouterr().out
    assert list(list_checkpoints(Path(bench.train(*job, "validation.best_by=loss").output_dir))) == [4]
    with pytest.raises(UserError, match="best_by is 'peek'"):
        bench.config(*job, "validation.best_by=peek")


def test_a_metric_that_fails_in_a_run_costs_no_step(bench, tmp_path):
    job = [*SCORED, "validation.samples=1", "validation.at_start=true", f"validation.metrics=[{tmp_path}/mine.py:mine]"]
    metric_file(tmp_path, "return row['gone']")
    with pytest.raises(RunFailed, match="mine raised KeyError"):
        bench.from_the_start().train(*job)
    assert not (tmp_path / "run-1/metrics.jsonl").exists()
    (tmp_path / "mine.py").write_text(
        "calls = []\ndef mine(answer, row):\n    calls.append(1)\n    return 1 / (len(calls) < 13)\n"
    )
    with pytest.raises(RunFailed, match="Step 2 is saved"):
        bench.from_the_start().train(*job)
    metric_file(tmp_path, "return 1")
    resumed = bench.train(*job, "resume_from_checkpoint=true")
    assert [line["val_mine"] for line in metrics(resumed)[2:]] == [1, 1, 1]
    assert [line["val_loss"] for line in metrics(resumed)] == [line["val_loss"] for line in metrics(bench.train(*job))]
    assert [sample["step"] for sample in read_lines(Path(resumed.output_dir, SAMPLES_FILE))] == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_two_ranks_share_the_questions_and_log_what_one_does(bench, tmp_path):
    job = [*SCORED, f"validation.metrics=[{metric_file(tmp_path, 'return len(answer)')}]", "validation.samples=5", *SGD]
    on_ranks(2, checks.scored_validation, bench.from_the_start(), job)
    bench.count = 1
    alone = bench.train(*job, "batch_size=2")
    assert read_lines(tmp_path / "run-1" / SAMPLES_FILE) == read_lines(tmp_path / "run-2" / SAMPLES_FILE)
    assert [line["val_mine"] for line in read_lines(tmp_path / "run-1/metrics.jsonl")] == [
        line["val_mine"] for line in metrics(alone)
    ]


def test_rows_from_an_iterator_keep_their_own_columns(bench):
    rows = ({"question": "q", "answer": str(number), "id": number} for number in range(9))
    assert [row["id"] for _, row in prompts_for(bench, rows, "dataset.max_rows=3")] == [0, 1, 2]


def test_a_plain_prompt_keeps_all_its_tokens(bench):
    text = "<|im_start|>user\nhi<|im_end|>\n"
    assert prompts_for(bench, [{"prompt": text, "completion": "a"}])[0][0] == text


def test_generate_loses_no_column(bench, command, tmp_path, notices):
    plain = write_rows(tmp_path / "plain.jsonl", [{"prompt": "sky", "completion": " blue"}])
    run = bench.train(f"dataset.source={plain}").output_dir
    rows = [{"prompt": "a", "answer": 7}, {"question": "a", "answer": "gold", "reference": "page 3"}]
    command(
        "generate",
        run,
        "--input",
        write_rows(tmp_path / "in.jsonl", rows),
        "--output",
        tmp_path / "out",
        "--max-new-tokens",
        1,
    )
    first, second = read_lines(tmp_path / "out")
    assert (first["reference"], second["old_answer"], second["reference"]) == (7, "gold", "page 3")


def test_a_metric_that_is_named_like_a_recipes_own_figure_stops_the_run(bench, tmp_path, monkeypatch):
    log = Run.log
    monkeypatch.setattr(Run, "log", lambda run, step, result, **extra: log(run, step, result, val_mine=0.5, **extra))
    with pytest.raises(RunFailed, match=r"also logs 'val_mine'.*Step 1 is saved"):
        bench.train(*SCORED, f"validation.metrics=[{metric_file(tmp_path, 'return 1')}]")


def test_a_bad_metric_is_named_by_its_own_setting_under_grpo(bench):
    for setting in ("validation.metrics", "grpo.rewards"):
        with pytest.raises(UserError, match=f"{setting}: there is no metric"):
            validation_metrics(bench.config(*SCORED, "grpo.generations=2", f"{setting}=[exact]"))
