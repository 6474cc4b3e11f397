"""A job for each method, and its oracle: the papers' formulas on `transformers`' whole logits, a sequence at a time."""

import functools
import itertools
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from memtune import Data, Model
from memtune.api.data import with_findings
from memtune.runtime.seeds import derive_seed
from tests.support.libraries import Optional
from tests.support.tiny import WORDS, make_model, write_rows
from tests.support.training import Oracle, examples_of, plain_loop, stock_model

peft = Optional("peft")
REWARDS = """
def vowels(answer, row):
    return sum(map(answer.count, "aeiou")) / 4

def short(answer, row):
    return len(answer) < row["size"]
"""


def make_assets(folder):
    """One file serves every method. Its answers are of very different lengths."""
    draw = random.Random(0)

    def words(*counts):
        return " ".join(draw.choices(WORDS, k=draw.choice(counts)))

    pairs = [
        {"prompt": f"{number} {words(2, 9)}", "chosen": words(1, 12), "rejected": words(2, 7)} for number in range(19)
    ]
    write_rows(folder / "pairs.jsonl", pairs)
    write_rows(
        folder / "marked.jsonl",
        [{"question": row["prompt"], "answer": row["chosen"], "label": draw.random() < 0.6} for row in pairs],
    )
    write_rows(
        folder / "labels.jsonl", [{"text": words(1, 4, 20), "label": draw.choice(["b", "a", "c"])} for _ in range(19)]
    )
    write_rows(folder / "numbers.jsonl", [{"text": words(1, 4, 20), "label": draw.random()} for _ in range(19)])
    write_rows(folder / "prompts.jsonl", [{"prompt": row["prompt"], "size": draw.randint(4, 9)} for row in pairs])
    (folder / "rewards.py").write_text(REWARDS)
    make_model(folder / "teacher", hidden_size=96, vocab_size=336, num_hidden_layers=2)
    make_model(folder / "chatty", eos_token_id=list(range(200, 260)))  # its answers end at different times


def jobs(folder):
    pairs, teacher = f"dataset.source={folder}/pairs.jsonl", f"distillation.teacher={folder}/teacher"
    grpo = [
        f"model.source={folder}/chatty", f"dataset.source={folder}/prompts.jsonl", "grpo.generations=3", "grpo.max_new_tokens=6",
        f"grpo.rewards=[{folder}/rewards.py:vowels,{folder}/rewards.py:short]", "grpo.reward_weights=[1,0.3]",
    ]  # fmt: skip
    return {
        "dpo": [pairs, "preference.label_smoothing=0.1", "preference.sft_weight=0.2"],
        "ipo": [pairs, "preference.loss=ipo", "preference.beta=0.8"],
        "orpo": [pairs, "preference.loss=orpo", "preference.beta=0.5"],
        "simpo": [pairs, "preference.loss=simpo", "preference.beta=2", "preference.gamma=0.7"],
        "kto": [f"dataset.source={folder}/marked.jsonl", "preference.loss=kto", "preference.undesirable_weight=1.5"],
        "forward_kl": [teacher, "distillation.temperature=2", "distillation.ratio=0.7"],
        "reverse_kl": [teacher, "distillation.divergence=reverse_kl", "distillation.offload_teacher=host"],
        "jsd": [teacher, "distillation.divergence=jsd", "distillation.ratio=1", "distillation.temperature=0.5"],
        "single_label": [f"dataset.source={folder}/labels.jsonl", "classification.task=single_label"],
        "regression": [f"dataset.source={folder}/numbers.jsonl", "classification.task=regression"],
        "reward": [pairs, "classification.task=reward"],
        "dapo": [*grpo, "grpo.temperature=0.7"],
        "grpo": [*grpo, "grpo.loss=grpo", "grpo.beta=0.3", "grpo.temperature=1.3"],
        "dr_grpo": [*grpo, "grpo.loss=dr_grpo", "grpo.scale_rewards=false", "grpo.mask_cut_off=false"],
        "on_policy": [*grpo[:2], teacher, "distillation.on_policy=true", "distillation.max_new_tokens=6"],
    }


NAMES = list(jobs(""))


def logprobs(model, ids, labels, temperature=1):
    """Of the trained tokens."""
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1] / temperature
    is_trained = labels[1:] != -100
    return logits.log_softmax(-1)[is_trained].gather(1, labels[1:][is_trained, None])[:, 0]


def _examples(batches):
    return [example for batch in batches for example in examples_of(batch)]


def _column(batches, name):
    return torch.cat([batch.sequence_columns[name] for batch in batches])


def starting_model(config):
    model = stock_model((config.preference and config.preference.reference) or config.model.source)
    if config.lora and config.lora.init_from:
        model = peft.PeftModel.from_pretrained(model, config.lora.init_from)
    return model.requires_grad_(False)


def _pair_loss(settings, own, reference):
    (chosen, rejected), (old_chosen, old_rejected), beta = own, reference, settings.beta
    if settings.loss == "ipo":
        return ((chosen - old_chosen).mean() - (rejected - old_rejected).mean() - 1 / (2 * beta)) ** 2
    if settings.loss == "simpo":
        return -F.logsigmoid(beta * (chosen.mean() - rejected.mean()) - settings.gamma)
    if settings.loss == "orpo":
        good, bad = (values.mean().exp() / (1 - values.mean().exp()) for values in own)
        return -chosen.mean() - beta * F.logsigmoid((good / bad).log())
    margin = beta * ((chosen - old_chosen).sum() - (rejected - old_rejected).sum())
    loss = F.binary_cross_entropy_with_logits(margin, torch.tensor(1.0 - settings.label_smoothing))
    return loss - (settings.sft_weight or 0) * chosen.mean()


def _preference(config, reference, model, batches):
    examples = _examples(batches)
    pairs = zip(examples[::2], examples[1::2], strict=True)
    losses = [
        _pair_loss(config.preference, *([logprobs(either, *one) for one in pair] for either in (model, reference)))
        for pair in pairs
    ]
    return torch.stack(losses).mean()


def _kto(config, reference, model, batches):
    def gain(ids, labels):
        return (logprobs(model, ids, labels) - logprobs(reference, ids, labels)).sum()

    settings, examples = config.preference, _examples(batches)
    rows = sorted((ids[: (labels >= 0).int().argmax()].tolist(), ids[labels >= 0].tolist()) for ids, labels in examples)
    others = []
    for index, (prompt, _) in enumerate(rows):
        others += [(prompt, answer) for _, answer in rows[index:] + rows[:index] if (prompt, answer) not in rows][:1]
    gains = [
        gain(torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)).item()
        for prompt, answer in others
    ]
    baseline, losses = max(0, np.mean(gains or [0])), []
    for example, is_good in zip(examples, _column(batches, "desirable"), strict=True):
        reward = settings.beta * (gain(*example) - baseline)
        losses.append(1 - reward.sigmoid() if is_good else settings.undesirable_weight * (1 - (-reward).sigmoid()))
    return torch.stack(losses).mean()


def _own_answers(config, model, batches, step):
    settings = types.SimpleNamespace(max_new_tokens=config.distillation.max_new_tokens, temperature=1)
    for (ids, _), row in zip(_examples(batches), _column(batches, "row").tolist(), strict=True):
        yield _sample(model, ids, derive_seed(config.seed, step, 0, row), settings, {1, 3, *range(200, 260)})


def _distillation(config, teacher, steps, model, batches):
    settings, losses = config.distillation, []
    for ids, labels in _own_answers(config, model, batches, next(steps)) if settings.on_policy else _examples(batches):
        own, taught = (either(input_ids=ids[None]).logits[0, :-1][labels[1:] != -100] for either in (model, teacher))
        p, q = ((logits[:, : own.shape[1]] / settings.temperature).softmax(-1) for logits in (own, taught))
        middle = (p + q) / 2
        terms = {
            "forward_kl": q * (q / p).log(),
            "reverse_kl": p * (p / q).log(),
            "jsd": (p * (p / middle).log() + q * (q / middle).log()) / 2,
        }
        cross_entropy = F.cross_entropy(own, labels[labels != -100], reduction="none")
        losses.append((1 - settings.ratio) * cross_entropy + settings.ratio * terms[settings.divergence].sum(-1))
    return torch.cat(losses).mean()


def _classification(config, model, batches):
    scores = torch.cat([model(input_ids=ids[None]).logits for ids, _ in _examples(batches)])
    if config.classification.task == "reward":
        return -F.logsigmoid(scores[0::2] - scores[1::2]).mean()
    if config.classification.task == "regression":
        return F.mse_loss(scores[:, 0], _column(batches, "label"))
    return F.cross_entropy(scores, _column(batches, "label"))


@torch.no_grad()
def _sample(model, prompt, seed, settings, stops):
    ids = prompt.tolist()
    for draw in np.random.default_rng([seed]).random(settings.max_new_tokens, np.float32):
        shares = (model(input_ids=torch.tensor([ids])).logits[0, -1] / settings.temperature).softmax(-1)
        ids.append(int((shares.cumsum(0) <= draw).sum()))
        if ids[-1] in stops:
            break
    return torch.tensor(ids), torch.tensor([-100] * len(prompt) + ids[len(prompt) :])


class _Grpo:
    def __init__(self, config, data):
        self.config, self.tokenizer, self.reference, self.calls = config, data.tokenizer, starting_model(config), 0
        self.rows = [prompt.row for prompt in data.prompts(data.training)]
        self.stops, self.rewards = {1, 3, *range(200, 260)}, {}
        exec(REWARDS, self.rewards)

    def _group(self, model, prompt, row, step):
        settings = self.config.grpo
        seeds = [derive_seed(self.config.seed, step, 0, row, turn) for turn in range(settings.generations)]
        group = [_sample(model, prompt, seed, settings, self.stops) for seed in seeds]
        texts = [
            self.tokenizer.decode([token for token in ids[len(prompt) :].tolist() if token not in self.stops])
            for ids, _ in group
        ]
        rewards = torch.tensor(
            [
                self.rewards["vowels"](text, self.rows[row]) + 0.3 * self.rewards["short"](text, self.rows[row])
                for text in texts
            ],
            dtype=torch.float64,
        )
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4 if settings.scale_rewards else 1)
        old = [logprobs(model, *example, settings.temperature).detach() for example in group]
        return zip(group, advantages.float(), old, strict=True)

    def __call__(self, model, batches):
        settings, losses = self.config.grpo, []
        step, iteration = divmod(self.calls, settings.iterations)
        self.calls += 1
        if not iteration:
            prompts = zip(_examples(batches), _column(batches, "row").tolist(), strict=True)
            self.rollouts = [one for (ids, _), row in prompts for one in self._group(model, ids, row, step + 1)]
        for example, advantage, old in self.rollouts:
            own, start = (logprobs(either, *example, settings.temperature) for either in (model, self.reference))
            ratio = (own - old).exp()
            clipped = ratio.clamp(1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon))
            kl = ((start - own).exp() - (start - own) - 1) * ratio
            if not settings.mask_cut_off or int(example[0][-1]) in self.stops:
                losses.append(settings.beta * kl - torch.minimum(ratio * advantage, clipped * advantage))
        if settings.loss == "grpo":
            return torch.stack([values.mean() for values in losses]).mean()
        return (
            torch.cat(losses).mean()
            if settings.loss == "dapo"
            else torch.cat(losses).sum() / (len(losses) * settings.max_new_tokens)
        )


def _classifier(config, data):
    ours = Model(with_findings(config, data))
    count, head = len(data.labels) or 1, ours.decoder.head_weight
    model = AutoModelForSequenceClassification.from_pretrained(config.model.source, num_labels=count, pad_token_id=None)
    model.score.weight.data = ours.tensors().read(head, range(count), torch.float32)  # it is drawn at random
    return model


def oracle(config):
    """What `plain_loop` returns."""
    data = Data(config)
    if config.classification:
        return plain_loop(config, step_loss=functools.partial(_classification, config), model=_classifier(config, data))
    if config.distillation:
        teacher = stock_model(config.distillation.teacher).requires_grad_(False)
        found = plain_loop(config, step_loss=functools.partial(_distillation, config, teacher, itertools.count()))
        return Oracle(*found) if config.distillation.on_policy else found
    if config.preference:
        function = _kto if config.preference.loss == "kto" else _preference
        return plain_loop(config, step_loss=functools.partial(function, config, starting_model(config)))
    repeats = config.grpo.iterations
    steps = list(itertools.chain.from_iterable([step] * repeats for step in data))
    first, last, losses = plain_loop(config, data=steps, step_loss=_Grpo(config, data))
    return Oracle(first, last, losses[repeats - 1 :: repeats])  # not run again, since it might sample other answers
