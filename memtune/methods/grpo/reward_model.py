"""A trained reward model as a reward. It reads each conversation through its own tokenizer and chat template."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.micro_batch import MicroBatch
from memtune.data.chat.replies import Reply
from memtune.data.rows.counts import RowCounts
from memtune.data.rows.forms import Conversation, Text
from memtune.data.tokens.encoder import Encoder
from memtune.data.tokens.prompts import Prompt
from memtune.data.tokens.tokenizer import load_tokenizer
from memtune.engine.engine import Engine
from memtune.errors import UserError, notice
from memtune.hub.description import read_settings, stated_positions
from memtune.loading.model import ModelSpec
from memtune.loading.score_head import stated_labels
from memtune.methods.classification.loss import scores
from memtune.methods.classification.rows import input_ids
from memtune.methods.second_model import SecondModel

_loaded = weakref.WeakValueDictionary[str, "RewardModel"]()


def _content(prompt: Prompt, answer: Reply) -> Conversation | Text:
    if prompt.dialogue is None:
        return Text(prompt.question, str(answer))
    messages = answer.messages or [*prompt.dialogue.asked(), {"role": "assistant", "content": str(answer)}]
    return Conversation(messages, prompt.dialogue.conversation.tools)


class RewardModel:
    def __init__(self, second: SecondModel) -> None:
        config, settings = second.config, read_settings(second.config.model)
        if len(stated_labels(settings) or ()) != 1:
            raise UserError(
                f"grpo.reward_model: {config.model.source} is not a model that gives one score. Train one with "
                "classification.task=reward, and name what `memtune export` writes."
            )
        self._limit = min(config.dataset.max_seq_len, stated_positions(settings) or config.dataset.max_seq_len)
        self._encoder = Encoder(load_tokenizer(config), config.dataset)
        self._engine = Engine(ModelSpec(config, second.task, frozen=True), config, max_tokens=self._limit)
        weakref.finalize(self, self._engine.close).atexit = False

    def _batches(self, sequences: Sequence[np.ndarray]) -> list[PackedBatch]:
        groups, room = list[list[np.ndarray]](), 0
        for ids in sequences:
            if len(ids) > room:
                groups.append([])
                room = self._limit
            groups[-1].append(ids)
            room -= len(ids)
        return [PackedBatch.from_examples([(ids, ids) for ids in group]) for group in groups]  # type: ignore[misc]

    def __call__(self, prompts: Sequence[Prompt], answers: Sequence[Reply]) -> list[float]:
        """It waits for no other rank, so one rank may call it alone."""
        sequences = [
            input_ids(self._encoder, _content(*pair), RowCounts()) for pair in zip(prompts, answers, strict=True)
        ]
        if any(len(ids) > self._limit for ids in sequences):
            notice(f"The reward model reads only the first {self._limit:,} tokens of a conversation.")
        loaded = self._engine.loaded
        batches = [
            MicroBatch(batch, loaded.device, shares_prefixes=False, only_trained_rows=False)
            for batch in self._batches([ids[: self._limit] for ids in sequences])
        ]
        with torch.no_grad():
            return torch.cat(loaded.run_forward(batches, scores))[:, 0].tolist()


def shared_reward_model(second: SecondModel) -> RewardModel:
    """A run's steps and its validation use one copy, which goes when neither needs it."""
    key = repr((second.config.model, second.config.device, second.config.output_dir))
    if (model := _loaded.get(key)) is None:
        model = _loaded[key] = RewardModel(second)
    return model
