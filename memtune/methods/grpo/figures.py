"""What a step of GRPO reports of its episodes, and the notices that follow from that."""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from memtune.agents.episode import Episode
from memtune.config.schema import GrpoConfig
from memtune.errors import counted, notice
from memtune.reporting.log import ROLLOUTS_FILE
from memtune.scoring.scoring import MetricFailed

_IDLE_STEPS = 5


class Summary(NamedTuple):
    """One episode's figures, which the ranks send to each other. One that it lacks is None."""

    reward: float | None
    answer_tokens: int
    cut_off: bool
    with_advantage: bool
    turns: int
    calls: int
    failed_calls: int
    surprise: float | None  # the negative sum of its tokens' log-probabilities
    scores: dict[str, float]


def summary_of(episode: Episode, reward: float | None, advantage: float | None, scores: dict[str, float]) -> Summary:
    logprobs = [logprob for sequence in episode.sequences for logprob in sequence.logprobs]
    counts = episode.turns, episode.calls, episode.failed_calls
    surprise = -sum(logprobs) if logprobs else None
    return Summary(reward, episode.trained_tokens, episode.is_cut_off, bool(advantage), *counts, surprise, scores)


def step_figures(
    summaries: Sequence[Summary],
    logged: Sequence[Mapping[str, list[float]]],
    has_tools: bool,
    has_several_rewards: bool,
) -> dict[str, float]:
    """Means over the episodes of all ranks. `logged` is what each rank's rewards have logged."""
    names = [
        "reward",
        "answer_tokens",
        "cut_off",
        "with_advantage",
        *(("turns", "calls", "failed_calls") if has_tools else ()),
    ]
    values = collections.defaultdict[str, list[float]](list)
    for summary in summaries:
        own = {name: getattr(summary, name) for name in names}
        own |= {f"reward_{name}": score for name, score in summary.scores.items() if has_several_rewards}
        for name, value in own.items():
            if value is not None:
                values[name].append(value)
    for of_a_rank in logged:
        for name, numbers in of_a_rank.items():
            values[f"logged_{name}"] += numbers
    figures = {name: statistics.fmean(numbers) for name, numbers in values.items()}
    if sampled := [summary for summary in summaries if summary.surprise is not None]:
        figures["entropy"] = sum(one.surprise or 0 for one in sampled) / sum(one.answer_tokens for one in sampled)
    if unscored := sum(summary.reward is None for summary in summaries):
        figures["without_reward"] = unscored / len(summaries)
    return figures


def sample_of(step: int, episode: Episode, reward: float | None, logged: Mapping[str, Any]) -> dict[str, Any]:
    """An episode's line in the file of samples."""
    sample = {"step": step, "question": episode.prompt.question, "answer": episode.reply, "reward": reward}
    return (
        sample
        | ({"messages": episode.messages} if episode.messages else {})
        | ({"logged": dict(logged)} if logged else {})
    )


class Watch:
    """Says when the steps teach nothing."""

    def __init__(self, settings: GrpoConfig, has_tools: bool, steps: int) -> None:
        self._settings, self._idle_steps = settings, 0
        self._unscored_steps, self._most_unscored = 0, min(steps, _IDLE_STEPS)
        self._limits = "grpo.max_new_tokens" + (", grpo.max_turns or dataset.max_seq_len" if has_tools else "")

    def see(self, figures: Mapping[str, float]) -> None:
        self._unscored_steps = 0 if "reward" in figures else self._unscored_steps + 1
        if self._unscored_steps == self._most_unscored:
            raise MetricFailed(
                f"For {counted(self._unscored_steps, 'step')}, every reward has returned None for every answer, so nothing can "
                "be learned. Check that grpo.rewards apply to these rows."
            )
        if figures["cut_off"] > 0.5:
            effect = "are left out of the loss" if self._settings.mask_cut_off else "are trained as they stand"
            notice(f"Most of a step's answers were cut off, and so {effect}. Raise {self._limits}.")
        self._idle_steps = 0 if figures["with_advantage"] else self._idle_steps + 1
        if self._idle_steps == _IDLE_STEPS:
            notice(
                f"For {_IDLE_STEPS} steps, all answers to a prompt have had the same reward, so nothing was learned. "
                f"{ROLLOUTS_FILE} has some. If they are all wrong, add a reward that gives partial credit."
            )
