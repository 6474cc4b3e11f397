"""Having an agent play many prompts, outside training: for validation, `eval` and `generate`."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from memtune.agents.episode import Episode
from memtune.agents.player import Player
from memtune.data.chat.replies import Reply
from memtune.data.tokens.prompts import Prompt
from memtune.errors import notice
from memtune.generation.sampling import Sampling
from memtune.runtime import ranks
from memtune.runtime.progress import progress_bar
from memtune.runtime.seeds import derive_seed
from memtune.scoring.metrics import Metrics, on_all_ranks
from memtune.scoring.scoring import Scores

_AT_ONCE = 64  # episodes, and so instances of an environment


def play_all(
    player: Player,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    metrics: Metrics,
    done: Collection[int] = (),
    keep: Callable[[int, Reply], None] = lambda number, reply: None,
) -> tuple[list[Reply], Scores]:
    """Each episode's last turn, with the whole conversation as its `messages`, and their scores. It is called as `answer_all` is.

    An episode is scored by the rank that played it, while its environment is still as the episode left it.
    """
    waiting = [number for number in range(len(prompts)) if number not in done]
    replies, scores, cut_off = dict[int, Reply](), {name: dict[int, float]() for name in metrics.scorers}, 0
    at_once = _AT_ONCE * ranks.world_size()
    with progress_bar(
        total=len(prompts), initial=len(done), desc="Playing", unit=" episodes", leave=False, delay=1
    ) as bar:
        for start in range(0, len(waiting), at_once):
            numbers = waiting[start : start + at_once][ranks.rank() :: ranks.world_size()]
            for episodes, of_these in _play_some(
                player, {number: prompts[number] for number in numbers}, sampling, metrics
            ):
                for number, (reply, is_cut_off) in episodes.items():
                    replies[number], cut_off = reply, cut_off + is_cut_off
                    keep(number, reply)
                for name, values in of_these.items():
                    scores[name] |= values
                bar.update(len(episodes))
    if cut_off:
        notice(
            f"{cut_off:,} of {len(replies):,} episodes were cut off, by the limit on a turn, on the turns or on the tokens."
        )
    return [replies[number] for number in waiting], {
        name: dict(sorted(values.items())) for name, values in scores.items()
    }


def _play_some(
    player: Player, prompts: dict[int, Prompt], sampling: Sampling, metrics: Metrics
) -> list[tuple[dict[int, tuple[Reply, bool]], Scores]]:
    """For each rank: its episodes' last turns and whether they were cut off, and its scores."""
    seeds = [derive_seed(sampling.seed, number) for number in prompts]
    with metrics.scoring() as scoring:
        episodes: list[Episode] = player.play(
            list(prompts.values()), dataclasses.replace(sampling, seed=seeds), scoring.caller, lambda *_: None
        )

        def score() -> tuple[dict[int, tuple[Reply, bool]], Scores]:
            scoring.add(list(prompts), list(prompts.values()), [episode.reply for episode in episodes])
            scores = scoring.finish()
            for episode in episodes:  # it stays on this rank
                episode.reply.environment = None
            return {number: (one.reply, one.is_cut_off) for number, one in zip(prompts, episodes, strict=True)}, scores

        return on_all_ranks(score)
