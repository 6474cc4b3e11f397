"""Rewards in both forms, plain and `async`, and those of other libraries."""

import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from memtune import UserError, train
from memtune.errors import RunFailed
from memtune.methods.grpo.batches import advantages
from memtune.reporting.log import ROLLOUTS_FILE, read_lines
from tests.support.agents import END, agent_job, call, scripted
from tests.support.llama_cpp import needs_llama_cpp, serving
from tests.support.stopping import assert_identical
from tests.support.tiny import exchange, make_model, write_rows
from tests.support.training import metrics

MANUAL = Path(__file__).parents[2] / "docs/agents.md"


def with_reward(jobs, folder, source, *more):
    path = folder / f"mine{len(list(folder.glob('mine*')))}.py"
    path.write_text(f"import asyncio, signal, threading\ncalls = []\n{source}")
    return [*jobs["dapo"], f"grpo.rewards=[{path}:mine]", "grpo.reward_weights=[]", "max_steps=2", *more]


def from_the_manual(first_words):
    (block,) = [block for block in re.findall(r"(?s)```python\n(.*?)```", MANUAL.read_text()) if first_words in block]
    return block


SCORE = "return len(answer) * row['size']"
IN_OWN_FORM = f"def mine(answer, row): {SCORE}"


@pytest.mark.parametrize(
    "source",
    [
        "def mine(completions, size, **_): return [len(text) * n for text, n in zip(completions, size)]",
        "async def mine(prompts, completions, size): return [len(text) * n for text, n in zip(completions, size)]",
        "def mine(**named): return [len(text) * n for text, n in zip(named['completions'], named['size'])]",
        "async def mine(answer, row): return len(answer) * row['size']",
        "async def inner(answer, row): return len(answer) * row['size']\ndef mine(answer, row): return inner(answer, row)",
        f"def mine(answer, row):\n    signal.signal(signal.SIGALRM, signal.SIG_DFL)\n    {SCORE}",
        f"async def mine(answer, row):\n    calls.append(1)\n    if len(calls) == 3: await asyncio.sleep(30)\n    {SCORE}",
        f"def mine(answer, row):\n    calls.append(1)\n    if len(calls) == 3: raise TimeoutError\n    {SCORE}",
    ],
    ids=[
        "TRL",
        "TRL async",
        "keywords",
        "async",
        "wrapped",
        "main thread only",
        "times out once",
        "plain times out once",
    ],
)
def test_every_form_of_a_reward_gives_the_same_weights(bench, jobs, tmp_path, source):
    config = bench.train(*with_reward(jobs, tmp_path, source, "grpo.timeout=0.2"))
    assert_identical(config, bench.train(*with_reward(jobs, tmp_path, IN_OWN_FORM)))


def test_a_reward_in_trls_form_is_given_what_trl_gives(bench, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def mine(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, level, **others):\n"
        "    assert prompts[0] == [{'role': 'user', 'content': 'sky'}] and completions[0][0]['role'] == 'assistant'\n"
        "    log_metric('step', trainer_state.global_step); log_extra('level', level)\n"
        "    return [len(ids) for ids in completion_ids]"
    )
    rows = [{"prompt": exchange("sky", "")[:1], "level": 7}] * 2
    folder = train(
        bench.config(f"grpo.rewards=[{tmp_path}/mine.py:mine]", "grpo.max_new_tokens=3", "max_steps=2"), rows=rows
    )
    lines = read_lines(folder / "metrics.jsonl")
    assert [line["logged_step"] for line in lines] == [0, 1] and lines[0]["reward"] == lines[0]["answer_tokens"]
    assert read_lines(folder / ROLLOUTS_FILE)[0]["logged"] == {"level": 7}


def test_an_answer_with_no_reward_is_left_out_of_its_groups_mean(bench, jobs, tmp_path, notices):
    assert advantages([1.0, None, 3.0], is_scaled=False) == [-1, None, 1] and advantages([None, 2.0], True) == [None, 0]
    never = (
        "async def mine(answer, row):\n    if len(answer) == 4: raise ConnectionError('down')\n    return len(answer)"
    )
    not_applying = "def mine(completions, **_): return [None if len(text) == 4 else len(text) for text in completions]"
    failed, skipped = (
        bench.train(*with_reward(jobs, tmp_path, one, "batch_size=9", "grpo.retries=1"))
        for one in (never, not_applying)
    )
    assert_identical(failed, skipped)
    assert 0 < metrics(failed)[0]["without_reward"] < 0.5 and any(
        "such answers are left out" in said for said in notices
    )


def test_a_judge_that_is_down_stops_the_run_with_its_steps_saved(bench, jobs, tmp_path):
    source = "async def mine(answer, row):\n    calls.append(1)\n    if len(calls) > 4: raise ConnectionError('down')\n    return 1"
    with pytest.raises(RunFailed, match=r"raised ConnectionError: down.*No answer could be scored.*Step 1 is saved"):
        bench.train(*with_reward(jobs, tmp_path, source, "grpo.retries=0"))


@pytest.mark.parametrize(("definition", "setting"), [("async def", "concurrency=4"), ("def", "threads=4")])
def test_rewards_run_together_up_to_their_limit(bench, jobs, tmp_path, definition, setting):
    wait = "await asyncio.sleep(0.05)" if definition == "async def" else "threading.Event().wait(0.05)"
    source = f"{definition} mine(answer, row):\n    calls.append(1); most = len(calls)\n    {wait}\n    calls.pop()\n    return most"
    config = bench.train(*with_reward(jobs, tmp_path, source, f"grpo.{setting}", "batch_size=4", "grpo.samples=12"))
    assert max(sample["reward"] for sample in read_lines(Path(config.output_dir, ROLLOUTS_FILE))) == 4


def test_a_groups_rewards_run_while_other_answers_are_being_written(bench, jobs, tmp_path):
    source = (
        "def mine(answer, row): return any('generation' in frame.filename for frame in __import__('inspect').stack(0))"
    )
    config = bench.train(*with_reward(jobs, tmp_path, source, "batch_size=4", "grpo.answers_at_once=3"))
    assert metrics(config)[0]["reward"] >= 0.5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def mine(a, b, c): ...", r"takes \(a, b, c\)"),
        ("def mine(completions, solution): ...", "needs solution, and the rows have prompt"),
    ],
)
def test_a_reward_in_neither_form_is_refused_before_loading_with_both(
    bench, jobs, tmp_path, monkeypatch, source, message
):
    monkeypatch.setattr("memtune.engine.loaded.LoadedModel._load", None)
    with pytest.raises(UserError, match=rf"{message}.*takes \(answer, row\).*\(prompts, completions, \*\*columns\)"):
        bench.train(*with_reward(jobs, tmp_path, source))


def scored_by(bench, tmp_path, rewards, answers):
    job = [
        setting for setting in agent_job(tmp_path / "job") if not setting.startswith(("grpo.tools", "grpo.max_turns"))
    ]
    write_rows(tmp_path / "job/rows.jsonl", [{"prompt": exchange("sky 0", "")[:1], "solution": r"$\frac{1}{2}$"}])
    with scripted(lambda row, number, turn: answers[number] + END):
        config = bench.train(*job, f"grpo.rewards=[{rewards}]", "grpo.samples=4")
    return [sample["reward"] for sample in read_lines(Path(config.output_dir, ROLLOUTS_FILE))]


ANSWERS = [r"<think>a</think>\boxed{0.5}", r"\boxed{1/2}", r"<think>a</think>\boxed{2}", "no"]


@pytest.mark.slow
@pytest.mark.needs("math_verify")
def test_the_math_reward_runs_in_a_process_of_its_own(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("memtune.scoring.mathematics.parsed", None)
    assert scored_by(bench, tmp_path, "math", ANSWERS) == [1, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.breadth
@pytest.mark.needs("trl", "math_verify")
def test_trls_own_rewards_run_unchanged(bench, tmp_path):
    rewards = "trl.rewards:accuracy_reward,trl.rewards:think_format_reward"
    assert scored_by(bench, tmp_path, rewards, ANSWERS) == [2, 1, 1, 0]


@pytest.mark.slow
def test_a_trained_reward_model_scores_as_it_does_in_transformers(bench, jobs, tmp_path, command):
    judge = tmp_path / "judge"
    assert command("export", bench.train(*jobs["reward"], "max_steps=2").output_dir, "--to", judge)[0] == 0
    job = [setting for setting in jobs["dapo"] if not setting.startswith("grpo.reward")]
    job += [f"grpo.reward_model={judge}", "max_steps=2", "validation.share=0.2"]
    config = bench.train(*job)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(judge), AutoTokenizer.from_pretrained(judge)
    for sample in read_lines(Path(config.output_dir, ROLLOUTS_FILE)):
        ids = tokenizer.apply_chat_template(exchange(sample["question"], sample["answer"]))["input_ids"]
        model.config.pad_token_id = None
        assert sample["reward"] == pytest.approx(model(input_ids=torch.tensor([ids])).logits.item(), abs=1e-4)
    figures = json.loads(command("eval", config.output_dir, "--json")[1])
    assert figures["reward"] == pytest.approx(metrics(config)[-1]["val_reward"], abs=1e-4)
    assert command("plan", *bench.arguments(*job, "device=cuda"))[0] == 0
    with pytest.raises(UserError, match="is not a model that gives one score"):
        bench.train(*job, f"grpo.reward_model={bench.assets}/tied")


@pytest.mark.slow
@needs_llama_cpp
def test_the_manuals_judge_asks_a_real_server(bench, jobs, tmp_path, command, monkeypatch):
    model = make_model(tmp_path / "judge", max_position_embeddings=1024)
    assert command("export", model, "--to", tmp_path / "judge.gguf")[0] == 0
    (tmp_path / "judge.py").write_text(from_the_manual("async def helpful"))
    with serving(tmp_path / "judge.gguf", context=1024) as server:
        monkeypatch.setenv("JUDGE_URL", f"{server.address}/v1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        config = bench.train(
            *jobs["dapo"], f"grpo.rewards=[{tmp_path}/judge.py:helpful]", "grpo.reward_weights=[]", "max_steps=2"
        )
    assert all(0 <= line["reward"] <= 1 and "without_reward" not in line for line in metrics(config))


OPENENV_SERVER = """
import sys, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

class Say(Action):
    message: str

class Echo(Observation):
    text: str

class Echoes(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = property(lambda self: State())
    def reset(self, **_): return Echo(text="Ready.")
    def step(self, action, **_): return Echo(text=action.message, reward=len(action.message))

uvicorn.run(create_fastapi_app(Echoes, Say, Echo, max_concurrent_envs=8), host="127.0.0.1", port=int(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.needs("openenv")
def test_the_manuals_class_plays_a_real_openenv_environment(bench, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("ECHO_URL", f"http://127.0.0.1:{port}")
    job = agent_job(tmp_path / "job", code=from_the_manual("class Echo"))
    job = [setting for setting in job if not setting.startswith(("grpo.tools", "grpo.rewards"))]
    with subprocess.Popen([sys.executable, "-c", OPENENV_SERVER, str(port)]) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            with scripted(lambda row, number, turn: ("done" if turn else call("say", message="x" * number)) + END):
                config = bench.train(*job, f"grpo.environment={tmp_path}/job/task.py:Echo", "max_steps=2")
        finally:
            server.kill()
    assert [(line["reward"], line["failed_calls"]) for line in metrics(config)] == [(1.5, 0)] * 2


def test_validation_and_the_trial_call_a_reward_as_training_does_and_its_file_runs_once(bench, tmp_path, command):
    (tmp_path / "mine.py").write_text(
        f"log = open('{tmp_path}/log', 'a', buffering=1)\nprint('null', file=log)\n"
        "def mine(completion_ids, trainer_state, reference, **_):\n"
        "    assert all(completion_ids) and reference[0] == {'a': 1}\n"
        "    print([len(reference), trainer_state.global_step, trainer_state.max_steps], file=log)\n"
        "    return list(range(len(reference)))"
    )
    rows = [{"prompt": f"sky {number}", "answer": "7", "reference": {"a": 1}} for number in range(12)]
    job = [f"dataset.source={write_rows(tmp_path / 'rows.jsonl', rows)}", f"grpo.rewards=[{tmp_path}/mine.py:mine]"]
    job += [
        "grpo.generations=3",
        "grpo.max_new_tokens=3",
        "max_steps=2",
        "validation.share=0.5",
        "dataset.packed=false",
    ]
    config = bench.train(*job)
    loaded, *calls = read_calls = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert loaded is None and all(calls) and max(size for size, _, _ in calls) == 3
    assert {steps for _, _, steps in calls} == {2} and calls[-1][1] == 2
    assert command("eval", config.output_dir)[0] == 0
    assert json.loads((tmp_path / "log").read_text().splitlines()[len(read_calls) + 1]) == [3, 2, 2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def mine(completions, **_): return [None] * len(completions)", "every reward has returned None"),
        ("async def mine(answer, row): raise asyncio.CancelledError", "mine raised CancelledError"),
    ],
)
def test_a_reward_that_never_gives_a_number_stops_the_run(bench, jobs, tmp_path, source, message):
    with pytest.raises(RunFailed, match=message):
        bench.train(*with_reward(jobs, tmp_path, source))
