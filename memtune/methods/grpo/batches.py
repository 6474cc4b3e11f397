"""From a step's scored episodes to the micro-batches that are trained."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence

import torch

from memtune.agents.episode import Episode
from memtune.config.schema import GrpoConfig
from memtune.data.batching.batch import PackedBatch
from memtune.data.images.processors import ImageProcessor

Trained = tuple[Episode, float]  # with its advantage


def advantages(rewards: Sequence[float | None], is_scaled: bool) -> list[float | None]:
    """Of one group's answers. They are exactly 0 if all the rewards are the same. An answer with no reward has none."""
    known = [reward for reward in rewards if reward is not None]
    mean = statistics.mean(known) if known else 0
    spread = statistics.stdev(known) + 1e-4 if is_scaled and len(known) > 1 else 1
    return [None if reward is None else (reward - mean) / spread for reward in rewards]


def is_counted(episode: Episode, advantage: float | None, settings: GrpoConfig) -> bool:
    """Whether the episode is a part of the loss, and of what that is divided by."""
    return advantage is not None and episode.trained_tokens > 0 and not (settings.mask_cut_off and episode.is_cut_off)


def size_in_loss(episodes: Sequence[Trained], settings: GrpoConfig) -> int:
    """In proportion to what `GrpoLoss` divides by."""
    return sum(episode.trained_tokens for episode, _ in episodes) if settings.loss == "dapo" else len(episodes)


def padding_batch() -> PackedBatch:
    """For a rank with nothing to train on, which must still take part in the step."""
    batch = PackedBatch.from_examples([([0, 0], [0, 0])]).with_columns(by_token={"advantage": torch.zeros(1)})
    return dataclasses.replace(batch, is_padding=True)


def within(episodes: Sequence[Trained], max_tokens: int) -> Iterator[list[Trained]]:
    """Episodes fit the micro-batch that was planned for them, unless they have several sequences."""
    part, tokens = list[Trained](), 0
    for episode, advantage in episodes:
        size = sum(len(sequence.ids) for sequence in episode.sequences)
        if part and tokens + size > max_tokens:
            yield part
            part, tokens = [], 0
        part.append((episode, advantage))
        tokens += size
    if part:
        yield part


def batch_of(episodes: Sequence[Trained], scale: float, processor: ImageProcessor | None) -> PackedBatch:
    """The sampled ids themselves are trained. A group's sequences start alike, so the engine shares their prompt."""
    parts = [
        (episode, sequence, advantage)
        for episode, advantage in episodes
        for sequence in episode.sequences
        if sequence.trained_tokens
    ]
    batch = PackedBatch.from_examples([(sequence.ids, sequence.labels) for _, sequence, _ in parts])
    if processor and any(episode.prompt.image_paths for episode, _ in episodes):
        images = [processor.inputs(sequence.ids, episode.prompt.image_paths) for episode, sequence, _ in parts]
        batch = dataclasses.replace(batch, images=tuple(images))
    by_token = {
        "advantage": [scale * advantage for _, sequence, advantage in parts for _ in range(sequence.trained_tokens)]
    }
    logprobs = [logprob for _, sequence, _ in parts for logprob in sequence.logprobs]
    if len(logprobs) == batch.trained_tokens:  # a recipe may have made the answers itself
        by_token["sampler"] = logprobs
    shares = torch.tensor([sequence.trained_tokens / episode.trained_tokens for episode, sequence, _ in parts])
    columns = {name: torch.tensor(values, dtype=torch.float32) for name, values in by_token.items()}
    return batch.with_columns({"share": shares}, columns)
