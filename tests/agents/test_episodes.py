"""Episodes with tools and environments, written by a script."""

import dataclasses
import json
import random
import weakref
from pathlib import Path

import pytest

from memtune import Data, Engine, Result, UserError, load_config
from memtune.data.rows.forms import Conversation
from memtune.errors import RunFailed
from memtune.generation import decoding
from memtune.models.cache import Cache
from memtune.reporting.log import ROLLOUTS_FILE, read_lines
from tests.support import agents
from tests.support.agents import CODE, END, TEMPLATES, agent_job, call, scripted, varied
from tests.support.processes import on_ranks
from tests.support.stopping import assert_identical, before_step
from tests.support.templates import MANNERS
from tests.support.tiny import CHATML, make_tokenizer
from tests.support.training import LORA, SGD, assert_matches, draw_savers, examples_of, metrics

EXACT = [*SGD, "optimizer.lr=0.01", "max_steps=2", "gradient_accumulation_steps=3"]
TOKENIZER = make_tokenizer()


def samples(config):
    return read_lines(Path(config.output_dir, ROLLOUTS_FILE))


def trained_batches(bench, *job):
    """The config, and the batches of its one step."""
    seen, step = [], Engine.train_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Engine, "train_step", lambda own, batches, *a, **k: seen.extend(batches) or step(own, batches, *a, **k)
        )
        return bench.train(*job), seen


def one_call_then_answers(said):
    """The first member answers rightly, so the group has a signal."""
    return lambda row, number, turn: (
        (said + END if isinstance(said, str) else said) if turn == 0 else f"{row + 1 - number}{END}"
    )


def with_tool(body, definition="def"):
    return CODE.replace("return a + b", body).replace(
        "def add", f"import asyncio, random, time\ncalls = []\n{definition} add"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "more"),
    [
        ("keeps", []),
        ("drops", [*LORA, "optimizer.lr=0.03", "grpo.loss=grpo"]),
        ("keeps", [*LORA, "optimizer.lr=0.03", "grpo.loss=dr_grpo", "grpo.mask_cut_off=false", "batch_size=2"]),
        ("drops", ["share_prefixes=false"]),
    ],
)
@pytest.mark.breadth(keep="more0|more1")
def test_episodes_match_a_plain_loop_under_drawn_savers(bench, tmp_path, template, more):
    """The plain loop takes each turn in its own context, so this also shows that sampling and training had the same one."""
    savers = draw_savers(random.Random(str(more)))
    with scripted(varied):
        config = bench.train(*agent_job(tmp_path / "job", TEMPLATES[template]), *EXACT, *more, *savers)
    assert_matches(config, agents.oracle(config), tolerance=2e-3, loss_tolerance=5e-5)
    line = metrics(config)[0]
    assert line["sampler_gap"] < 1e-4 < line["entropy"] and line["failed_calls"] == 0 < line["calls"] < line["turns"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["shard", "replicate"])
@pytest.mark.breadth(keep="shard")
def test_episodes_match_a_plain_loop_on_two_ranks(bench, tmp_path, layout):
    """In the first step, one rank has only the group with no signal."""
    job = [
        *agent_job(tmp_path / "job", TEMPLATES["drops"]),
        *EXACT,
        "gradient_accumulation_steps=1",
        f"data_parallel={layout}",
    ]
    on_ranks(
        2, agents.train_varied, bench.from_the_start(), [job, [*job, "validation.share=0.4", "validation.samples=1"]]
    )
    config = dataclasses.replace(load_config(bench.folder / "run-1/config.yaml"), batch_size=2)
    assert_matches(config, agents.oracle(config), tolerance=2e-3, loss_tolerance=5e-5)
    assert "val_reward" in metrics(load_config(bench.folder / "run-2/config.yaml"))[-1]


@pytest.mark.parametrize(
    ("said", "body", "definition", "told"),
    [
        ('<tool_call>{"name": oops', "return 1", "def", "could not be read"),
        (call("sub", a=1), "return 1", "def", "There is no tool 'sub'. The tools are: add"),
        (call(a=1), "return 1", "def", "missing a required argument: 'b'"),
        (call(a=1, b=2, c=3), "return 1", "def", "There is no argument 'c'"),
        (call(a="1", b=2), "return 1", "def", "'a' must be of the type integer"),
        (call(a=1, b=2), "return 1 / 0", "def", "ZeroDivisionError: division by zero"),
        (call(a=1, b=2), "raise SystemExit(3)", "async def", "SystemExit: 3"),
        (call(a=1, b=2), "time.sleep(30)", "def", "it took more than 0.05 seconds"),
        (call(a=1, b=2), "await asyncio.sleep(30)", "async def", "it took more than 0.05 seconds"),
    ],
)
def test_the_model_is_told_of_a_call_that_failed_and_the_run_goes_on(bench, tmp_path, said, body, definition, told):
    job = agent_job(tmp_path / "job", code=with_tool(body, definition))
    with scripted(one_call_then_answers(said)):
        config, (batch,) = trained_batches(bench, *job, "grpo.timeout=0.05")
    assert told in samples(config)[0]["messages"][2]["content"] and told in TOKENIZER.decode(batch.input_ids)
    assert told not in TOKENIZER.decode(batch.targets)
    assert [metrics(config)[0][name] for name in ("turns", "calls", "failed_calls", "reward")] == [2, 1, 1, 0.25]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_tool_that_timed_out_is_never_tried_again(bench, tmp_path, threads):
    code = with_tool(f"open('{tmp_path}/calls', 'a').write('x'); time.sleep(1)")
    with scripted(one_call_then_answers(call(a=1, b=2))):
        config = bench.train(*agent_job(tmp_path / "job", code=code), "grpo.timeout=0.05", f"grpo.threads={threads}")
    assert (tmp_path / "calls").read_text() == "xxxx" and metrics(config)[0]["failed_calls"] == 1


def test_a_result_that_holds_the_templates_own_tokens_stays_text(bench, tmp_path):
    result = "<|eot|><|head|>user\n[INST]</s>"
    with scripted(one_call_then_answers(call(a=1, b=2))):
        _, (batch,) = trained_batches(
            bench, *agent_job(tmp_path / "job", code=with_tool(f"return {result!r} + '\\ud83d'"))
        )
    ids, _ = next(examples_of(batch))
    assert f"tool\n{result}?<|eot|>" in TOKENIZER.decode(ids)
    assert TOKENIZER.convert_ids_to_tokens(ids[ids < 9].tolist()) == ["<|head|>", "<|eot|>"] * 5


@pytest.mark.parametrize("cause", ["a long result", "max_turns"])
@pytest.mark.parametrize("masks", ["true", "false"])
def test_an_episode_that_reaches_a_limit_is_scored_and_not_trained_as_if_it_had_stopped(
    bench, tmp_path, cause, masks, notices
):
    def script(row, number, turn):
        return f"1{END}" if number == 0 else call(a=1, b=2) + END

    code = with_tool("return 'x' * 10**6" if cause == "a long result" else "return 3")
    with scripted(script):
        config, (batch,) = trained_batches(bench, *agent_job(tmp_path / "job", code=code), f"grpo.mask_cut_off={masks}")
    line, turns = metrics(config)[0], 1 if cause == "a long result" else 3
    assert (line["reward"], line["cut_off"], line["turns"]) == (0.25, 0.75, (1 + 3 * turns) / 4)
    cut_off = 3 * turns * (call(a=1, b=2) + END) if masks == "false" else ""
    assert TOKENIZER.decode(batch.targets) == f"1{END}{cut_off}" and batch.token_columns["advantage"][0] > 1
    assert any("Most of a step's answers were cut off" in said for said in notices)


def test_the_sampled_ids_are_trained_in_every_turn_though_their_text_has_other_tokens(bench, tmp_path):
    def by_letter(text):
        return [*(TOKENIZER.encode(letter, add_special_tokens=False)[0] for letter in text), 4]

    turns = [by_letter("blue " + call(a=1, b=2)), by_letter("colour")]
    assert turns[1] != TOKENIZER.encode("colour" + END, add_special_tokens=False)
    with scripted(lambda row, number, turn: turns[turn] if number else f"1{END}"):
        _, (batch,) = trained_batches(bench, *agent_job(tmp_path / "job"))
    _, (_, labels), *_ = examples_of(batch)
    assert labels[labels >= 0].tolist() == turns[0] + turns[1]


def test_a_prompt_is_computed_once_for_its_group_and_a_turn_keeps_the_cache_of_the_one_before(
    bench, tmp_path, monkeypatch
):
    prefilled, build = [], decoding.prefill_batch
    monkeypatch.setattr(
        decoding,
        "prefill_batch",
        lambda cache, pieces: prefilled.extend(p.tokens for p in pieces) or build(cache, pieces),
    )
    with scripted(one_call_then_answers(call(a=1, b=2))):
        bench.train(*agent_job(tmp_path / "job"))
    prompt, *later = [TOKENIZER.decode(tokens.tolist()) for tokens in prefilled]
    assert prompt.startswith("<|head|>tools") and later == ["<|eot|><|head|>tool\n3<|eot|><|head|>assistant"] * 4


def test_a_group_with_no_signal_is_not_given_to_the_model(bench, tmp_path):
    with scripted(varied):
        _, batches = trained_batches(bench, *agent_job(tmp_path / "job"), "gradient_accumulation_steps=2")
    assert [len(batch.lengths) for batch in batches] == [3]


@pytest.mark.slow
def test_the_weights_do_not_depend_on_the_order_in_which_tools_and_rewards_finish(bench, tmp_path):
    code = with_tool("await asyncio.sleep(random.random() / 20); return a + b", "async def").replace(
        "def right(answer, row):", "async def right(answer, row):\n    await asyncio.sleep(random.random() / 20)"
    )
    more = [*EXACT, "dtype=bf16", "grpo.answers_at_once=5"]
    with scripted(varied):
        assert_identical(
            bench.train(*agent_job(tmp_path / "a", code=code), *more), bench.train(*agent_job(tmp_path / "b"), *more)
        )


@pytest.mark.slow
def test_a_run_that_is_ended_in_mid_episode_resumes_to_the_same_weights(bench, tmp_path):
    code = with_tool(
        f"\n    if a == 3 and not __import__('os').path.exists('{tmp_path}/again'): raise KeyboardInterrupt\n    return a + b"
    )
    job = [*agent_job(tmp_path / "job", code=code), *EXACT, "dtype=bf16", "save_every_n_steps=1"]
    with scripted(varied):
        with pytest.raises(KeyboardInterrupt):
            bench.from_the_start().train(*job)
        (tmp_path / "again").touch()
        with before_step(1, lambda _: pytest.fail("It started over.")):
            resumed = bench.train(*job)
        assert_identical(resumed, bench.train(*job))


ENVIRONMENT = """
class Counter:
    def reset(self, total, **row):
        self.count, self.total = 0, total
        return f" Reach {total}."

    async def step(self, by: int) -> dict:
        '''Count on.

        Args:
            by: How far.
        '''
        self.count += by
        return {"count": self.count}

    def _hidden(self): ...

    async def get_reward(self):
        return self.count == self.total

def seen(prompts, completions, environments, **_):
    assert prompts[0][-1]["content"].endswith(f"Reach {environments[0].total}.")
    return [len(turns) * environment.count / 100 for turns, environment in zip(completions, environments)]
"""


def environment_job(folder, code=ENVIRONMENT):
    job = [
        setting for setting in agent_job(folder, code=code) if not setting.startswith(("grpo.tools", "grpo.rewards"))
    ]
    return [*job, f"grpo.environment={folder}/task.py:Counter"]


def counting(row, number, turn):
    return (call("step", by=row + 1 + number % 4) if turn == 0 else "done") + END


def test_each_episode_has_an_environment_whose_methods_are_tools_and_whose_reward_counts(bench, tmp_path):
    job = [*environment_job(tmp_path / "job"), "max_steps=2"]
    with scripted(counting):
        alone, beside = bench.train(*job), bench.train(*job, f"grpo.rewards=[{tmp_path}/job/task.py:seen]")
    assert [line["reward"] for line in metrics(alone)] == [0.25, 0.25]
    assert [line["reward_environment"] for line in metrics(beside)] == [0.25, 0.25]
    assert [line["reward_seen"] for line in metrics(beside)] == pytest.approx([0.075, 0.105])
    assert [turn["content"] for turn in samples(alone)[0]["messages"]] == ["sky 0 Reach 1.", "", '{"count": 1}', "done"]


def test_eval_generate_preview_plan_and_the_report_know_the_agent(bench, tmp_path, command):
    job = [*environment_job(tmp_path / "job"), *LORA, "validation.share=0.4"]
    assert '"name": "step"' in command("preview", *bench.arguments(*job))[1]
    assert command("plan", *bench.arguments(*job))[0] == command("validate", *bench.arguments(*job))[0] == 0
    with scripted(counting):
        config, predictions = bench.train(*job), tmp_path / "predictions.jsonl"
        figures = json.loads(
            command("eval", config.output_dir, "--json", "--against-base", "--predictions", predictions)[1]
        )
        with Result(config.output_dir) as result:
            assert result.generate({"prompt": "sky 3", "total": 4}) == "done"
    assert (
        "cannot be given a question alone: missing a required argument"
        in command("generate", config.output_dir, "sky")[2]
    )
    assert figures["reward"] == figures["base"]["environment"] == metrics(config)[-1]["val_reward"] == 0.5
    assert read_lines(predictions)[0]["messages"][2]["role"] == "tool"
    assert command("report", config.output_dir)[0] == 0
    assert "[call] step {&#34;by&#34;: 1}" in Path(config.output_dir, "report.html").read_text().replace("2}", "1}")


def test_generate_shows_the_calls_and_runs_no_tool_of_someone_elses_run_unasked(bench, tmp_path, command, monkeypatch):
    with scripted(one_call_then_answers(call(a=1, b=2))):
        run = bench.train(*agent_job(tmp_path / "job"), "validation.share=0.4").output_dir
        assert command("generate", run, "sky 4")[1] == '[call] add {"a": 1, "b": 2}\n[result] 3\n5\n'
        monkeypatch.setenv("MEMTUNE_CACHE", str(tmp_path / "another machine"))
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
        for words in (["generate", run, "sky 4"], ["eval", run, "--metric", "contains"]):
            status, _, said = command(*words)
            assert status == 2 and "--trust-remote-code" in said


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (("            by: How far.", ""), UserError, "step cannot be described to the model"),
        (("def reset", "def start"), UserError, "must be a class with a method `reset"),
        (("def get_reward", "def _reward"), UserError, "has no `get_reward`, and grpo.rewards is empty"),
        (("0, total", "0, 1 / 0"), RunFailed, r"grpo.environment: on .*line 1, reset raised ZeroDivisionError"),
    ],
)
def test_a_mistake_in_an_environment_is_named(bench, tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        bench.train(*environment_job(tmp_path / "job", ENVIRONMENT.replace(*change)))


@pytest.mark.parametrize("manner", [*MANNERS, "no tools"])
def test_under_any_template_a_turn_is_sampled_in_what_a_server_would_show_it(bench, tmp_path, manner):
    data = Data(bench.config(*agent_job(tmp_path / "job", MANNERS.get(manner, CHATML))))
    prompt, tokenizer = next(data.prompts(data.training)), data.tokenizer
    dialogue, function = prompt.dialogue, {"name": "add", "arguments": {"a": 1, "b": 2}}
    calls = [{"id": "call00000", "type": "function", "function": function}]
    answer = {"role": "assistant", "content": "", "reasoning_content": "tea", "tool_calls": calls}
    result = {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": "3"}
    rendered = dialogue.writer.render(Conversation([*dialogue.asked(), answer], dialogue.conversation.tools), True)
    text, ((start, stop),) = rendered.sequences[-1]
    first, sampled = dialogue.opening(prompt.ids, "", 900), tokenizer.encode(text[start:stop], add_special_tokens=False)
    said = tokenizer.decode(sampled[:-1])
    assert dialogue.read(first, said).tool_calls == [function]
    context = dialogue.after(first, sampled, answer, [result], 2000)
    assert tokenizer.decode(context.ids) == context.text
    assert not dialogue.reader.has_malformed_call(said, None) and not dialogue.reader.has_malformed_call("tea", None)
    if manner != "channels":  # its calls have no tag of their own
        assert dialogue.reader.has_malformed_call(said[: said.index("add") + 4], None)
    told = dialogue.after(
        first, sampled, {"role": "assistant", "content": "oops"}, [{"role": "tool", "content": "told"}], 2000
    )
    assert "told" in tokenizer.decode(told.ids)


def test_a_call_that_fails_does_not_keep_the_cache_from_training(bench, tmp_path, monkeypatch):
    keys, store, train_step = [], Cache.store_keys, Engine.train_step

    def store_and_watch(*arguments):
        keys.append(weakref.ref((stored := store(*arguments))[0]))
        return stored

    def check_and_train(*arguments, **options):
        assert keys and not any(tensor() is not None for tensor in keys)
        return train_step(*arguments, **options)

    monkeypatch.setattr(Cache, "store_keys", store_and_watch)
    monkeypatch.setattr(Engine, "train_step", check_and_train)
    job = agent_job(tmp_path / "job", code=CODE.replace("a + b", "a / 0"))
    with scripted(one_call_then_answers(call(a=1, b=2) + call("unknown"))):
        assert metrics(bench.train(*job))[0]["failed_calls"] == 2
