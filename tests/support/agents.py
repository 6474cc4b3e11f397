"""A task with tools for a tiny model, which is made to write what a script says."""

import contextlib
import functools
import json
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from memtune import Data
from memtune.generation.sampling import Sampling
from memtune.generation.step import Steps
from tests.support.templates import MANNERS
from tests.support.tiny import WORDS, make_model, make_tokenizer, write_rows
from tests.support.training import plain_loop

CODE = """
def add(a: int, b: int) -> int:
    '''Add.

    Args:
        a: One.
        b: Two.
    '''
    return a + b

def right(answer, row):
    return float(answer.text == str(row["total"]))
"""
TEMPLATES = {"keeps": MANNERS["json"], "drops": MANNERS["drops earlier reasoning"]}
END = "<|eot|>"


def agent_job(folder, template=TEMPLATES["keeps"], code=CODE, rows=5):
    folder.mkdir(exist_ok=True)
    make_model(folder / "model", template=template, eos_token_id=[1, 4], max_position_embeddings=2048)
    (folder / "task.py").write_text(code)
    write_rows(folder / "rows.jsonl", [{"prompt": f"{WORDS[n]} {n}", "total": n + 1} for n in range(rows)])
    return [
        f"model.source={folder}/model", f"dataset.source={folder}/rows.jsonl", "dataset.max_seq_len=900", "dataset.packed=false",
        f"grpo.tools=[{folder}/task.py:add]", f"grpo.rewards=[{folder}/task.py:right]", "grpo.generations=4",
        "grpo.max_new_tokens=150", "grpo.max_turns=3", "max_steps=1", "shuffle=false",
    ]  # fmt: skip


def call(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@contextlib.contextmanager
def scripted(script, tokenizer=None):
    """`script(the row's number, the answer's number, turn)` gives each turn as text or as ids. Probabilities are the model's own."""
    tokenizer, run, forced = tokenizer or make_tokenizer(), Steps.run, []

    @functools.cache
    def tokens_of(answer):
        turn, first = 0, answer
        while first.follows:
            turn, first = turn + 1, first.follows
        question = tokenizer.decode(first.prompt.tolist()).rpartition("user\n")[2]
        said = script(int(question.split()[1][0]), answer.number, turn)
        return tokenizer.encode(said, add_special_tokens=False) if isinstance(said, str) else said

    def run_one_step(own, answers, *rest):
        forced[:] = [tokens_of(answer)[len(answer.tokens)] for answer in answers]
        return run(own, answers, *rest)

    def choose(own, logits, draws):
        tokens = F.pad(torch.tensor(forced), (0, len(logits) - len(forced)))
        return tokens, (logits.float() / (own.temperature or 1)).log_softmax(-1).gather(1, tokens[:, None])[:, 0]

    with mock.patch.object(Steps, "run", run_one_step), mock.patch.object(Sampling, "choose", choose):
        yield


def varied_turns(row, member):
    """As (reasoning, the arguments of a call or None, text). Row 1 gives no signal, and the last member runs out of turns."""
    use, wrong = ("tea", {"a": row, "b": 1}, ""), ("one", None, "0")
    if row == 1:
        return [use, wrong]
    return [[use, ("sky", None, str(row + 1))], [wrong], [use, ("blue", {"a": 2, "b": 2}, ""), wrong], [use] * 3][
        member % 4
    ]


def varied(row, number, turn):
    reasoning, arguments, text = varied_turns(row, number)[turn]
    return f"<think>{reasoning}</think>{text}{call(**arguments) if arguments else ''}{END}"


def train_varied(bench, jobs):
    with scripted(varied):
        for job in jobs:
            bench.train(*job)


def _turn_losses(model, tokenizer, tools, row, member):
    """Each turn's negative log-probabilities, in the context that the stock chat template gives it."""
    messages, losses = [{"role": "user", "content": f"{WORDS[row]} {row}"}], []
    for turn, (reasoning, arguments, text) in enumerate(varied_turns(row, member)):
        context = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        said = tokenizer.encode(varied(row, member, turn), add_special_tokens=False)
        logits = model(input_ids=torch.tensor([context + said])).logits[0, len(context) - 1 : -1]
        losses.append(F.cross_entropy(logits, torch.tensor(said), reduction="none"))
        if arguments:
            calls = [{"function": {"name": "add", "arguments": arguments}}]
            messages.append({"role": "assistant", "reasoning_content": reasoning, "content": text, "tool_calls": calls})
            messages.append({"role": "tool", "content": str(arguments["a"] + arguments["b"])})
    return torch.cat(losses)


def oracle(config):
    """A plain loop over the episodes of `varied`. Every group is computed, whether or not it has a signal."""
    tokenizer, names, settings = AutoTokenizer.from_pretrained(config.model.source), {}, config.grpo
    exec(CODE, names)

    def step_loss(model, batches):
        losses = []
        for row in torch.cat([batch.sequence_columns["row"] for batch in batches]).tolist():
            rewards = torch.tensor([row != 1 and member == 0 for member in range(4)], dtype=torch.float64)
            for member, advantage in enumerate(((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist()):
                if not (settings.mask_cut_off and member == 3 and row != 1):
                    surprise = _turn_losses(model, tokenizer, [get_json_schema(names["add"])], row, member)
                    losses.append(-advantage * (surprise.detach() - surprise).exp())
        if settings.loss == "grpo":
            return torch.stack([values.mean() for values in losses]).mean()
        total = torch.cat(losses).sum()
        return total / (sum(map(len, losses)) if settings.loss == "dapo" else len(losses) * settings.max_new_tokens)

    return plain_loop(config, data=Data(config), step_loss=step_loss)
