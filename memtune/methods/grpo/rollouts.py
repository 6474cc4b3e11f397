"""GRPO's rollouts: playing a step's episodes, scoring them, and making batches of them to train on."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from memtune.agents.episode import Episode
from memtune.agents.player import Player, dialogue_of, single_turn
from memtune.config.functions import code_of_the_run
from memtune.data.loader import Step
from memtune.data.tokens.cache import TokenCache
from memtune.data.tokens.prompts import Prompt, random_prompt
from memtune.engine.engine import Engine
from memtune.errors import UserError
from memtune.losses.logprobs import token_logprobs
from memtune.methods.annotator import BatchAnnotator, Batches, Job
from memtune.methods.grpo import batches as batching
from memtune.methods.grpo.batches import Trained
from memtune.methods.grpo.figures import Summary, Watch, sample_of, step_figures, summary_of
from memtune.methods.grpo.method import Grpo, weighted_rewards
from memtune.methods.step_prompts import Place, check_positions, places_and_ids
from memtune.reporting.log import ROLLOUTS_FILE, MetricsLog
from memtune.runtime import ranks
from memtune.runtime.seeds import derive_seed
from memtune.scoring.metrics import Metrics, on_all_ranks
from memtune.scoring.scoring import Scoring


class Rollouts(BatchAnnotator):
    _scoring: Scoring | None = None  # of the step that is being played

    def load(self, job: Job) -> Engine:
        assert job.config.grpo is not None
        self.job, self.settings, self._method = job, job.config.grpo, Grpo(job.config)
        shape, length = self._method.shape, int(job.data.training.corpus.lengths.max())
        longest = job.config.dataset.max_seq_len if shape.turns else length + shape.answer_tokens
        check_positions(job, longest, "dataset.max_seq_len" if shape.turns else "grpo.max_new_tokens")
        self.metrics = Metrics([], "grpo.rewards", code=(code := code_of_the_run()), limits=self._method.call_limits())
        self._toolbox, self.metrics.steps = self._method.toolbox(code), len(job.data)
        self._method.add_rewards(self.metrics, self._toolbox)
        self._prompts_by_row = dict(self._read_prompts())
        self._watch, self.unwritten = Watch(self.settings, bool(self._toolbox), len(job.data)), list[dict[str, Any]]()
        prompts = self.metrics.checked(self._prompts_by_row.values(), bool(self.settings.environment))
        if self._toolbox:
            dialogue_of(prompts[0])
        else:  # the rewards of an agent expect an episode, and one that is made up might break them
            on_all_ranks(lambda: self.metrics.try_out(prompts[0]))
        if job.second_model:
            self.frozen = job.frozen_engine(job.second_model.config)
        return super().load(job)

    def _read_prompts(self) -> Iterator[tuple[Place, Prompt]]:
        """The batches have the tokens, so the prompts do not keep them."""
        for number, source in enumerate(self.job.data.training.corpus.sources):
            used = set(source.row_of.tolist())
            if not isinstance(source, TokenCache):
                yield from (((number, row), random_prompt([])) for row in used)
                continue
            prompter = self.job.data.prompter(source.inputs.source.settings)
            for index, (row, columns) in enumerate(source.inputs.with_columns()):
                if index in used:
                    yield (number, index), prompter.prompt(row, columns, needs_answer=False)._replace(ids=[])

    def _prompts_and_seeds(self, step: Step) -> tuple[list[Prompt], list[int]]:
        prompts, seeds = [], []
        for place, ids in itertools.chain.from_iterable(map(places_and_ids, step.batches)):
            prompts += [self._prompts_by_row[place]._replace(ids=ids)] * self.settings.generations
            seeds += [
                derive_seed(self.job.config.seed, step.number, *place, n) for n in range(self.settings.generations)
            ]
        return prompts, seeds

    def prompts(self, step: Step) -> tuple[list[list[int]], list[int]]:
        """For a recipe that writes the answers itself: this rank's prompts, each `generations` times in a row, and a seed for
        each. The seeds make the answers the same for any micro-batch size and any number of ranks."""
        prompts, seeds = self._prompts_and_seeds(step)
        if self._toolbox or self.job.data.has_images:
            raise UserError("Token ids alone cannot carry tools or images. Have the recipe call rollouts.play(step).")
        return [prompt.ids for prompt in prompts], seeds

    def _new_scoring(self, step: Step) -> Scoring:
        self._close_scoring()
        self.metrics.step = step.number - 1
        self._scoring = self.metrics.scoring()
        return self._scoring

    def _close_scoring(self) -> None:
        if self._scoring:
            self._scoring.caller.close()
        self._scoring, self._played = None, list[Episode]()

    def _start_scoring(self, scoring: Scoring, first: int, group: Sequence[Episode]) -> None:
        scoring.add(range(first, first + len(group)), [one.prompt for one in group], [one.reply for one in group])

    def play(self, step: Step) -> list[Episode]:
        """Play `generations` episodes for each of this rank's prompts. A group's rewards start as soon as it has ended."""
        (prompts, seeds), scoring = self._prompts_and_seeds(step), self._new_scoring(step)
        size, ended, sampling = self.settings.generations, dict[int, Episode](), self._method.sampling()

        def on_end(number: int, episode: Episode) -> None:
            ended[number], first = episode, number - number % size
            if all(other in ended for other in range(first, first + size)):
                self._start_scoring(scoring, first, [ended[other] for other in range(first, first + size)])

        player = Player(self.engine, self.job.data.tokenizer, self.job.data.processor, self._toolbox)
        self._played = player.play(prompts, dataclasses.replace(sampling, seed=seeds), scoring.caller, on_end)
        return list(self._played)

    def _as_episodes(self, step: Step, answers: Sequence[Any]) -> list[Episode]:
        """Answers that are not those of `play` have not been given to the rewards yet."""
        if self._scoring and len(answers) == len(self._played) and all(map(operator.is_, answers, self._played)):
            return self._played
        (prompts, _), scoring = self._prompts_and_seeds(step), self._new_scoring(step)
        episodes = [
            answer
            if isinstance(answer, Episode)
            else single_turn(prompt, answer, self.engine.stop_ids, self.job.data.tokenizer)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        for first in range(0, len(episodes), self.settings.generations):
            self._start_scoring(scoring, first, episodes[first : first + self.settings.generations])
        return episodes

    def _judge(self, step: Step, episodes: Sequence[Episode]) -> tuple[list[list[Trained]], list[Summary]]:
        """Returns each group's episodes that count in the loss, and every episode's figures."""
        assert self._scoring is not None
        settings, size, scores = self.settings, self.settings.generations, self._scoring.finish()
        rewards = list(map(weighted_rewards(settings, scores).get, range(len(episodes))))
        groups, summaries = [], []
        for first in range(0, len(episodes), size):
            groups.append(list[Trained]())
            for number, advantage in enumerate(
                batching.advantages(rewards[first : first + size], settings.scale_rewards), first
            ):
                if is_counted := batching.is_counted(episodes[number], advantage, settings):
                    groups[-1].append((episodes[number], advantage or 0.0))
                own_scores = {name: values[number] for name, values in scores.items() if number in values}
                summaries.append(summary_of(episodes[number], rewards[number], is_counted and advantage, own_scores))
        if ranks.rank() == 0:
            for number, episode in enumerate(episodes[: settings.samples]):
                self.unwritten.append(sample_of(step.number, episode, rewards[number], self._scoring.extras[number]))
        return groups, summaries

    def _batches(self, step: Step, groups: list[list[Trained]]) -> Batches:
        """A group with no advantage has no gradient, unless there is a KL term. It is left out, and the other advantages are
        scaled down by its share, so the step is exactly what it would be with that group in it."""
        settings, all_trained = self.settings, list(itertools.chain(*groups))
        kept = [group if settings.beta or any(advantage for _, advantage in group) else [] for group in groups]
        sizes = [batching.size_in_loss(episodes, settings) for episodes in (list(itertools.chain(*kept)), all_trained)]
        kept_size, whole_size = map(sum, zip(*ranks.all_gather(sizes), strict=True))
        remaining, parts = iter(kept), list[list[Trained]]()
        for prompts in step.batches:
            episodes = list(itertools.chain(*itertools.islice(remaining, 0 if prompts.is_padding else prompts.samples)))
            parts += batching.within(episodes, self.job.data.max_tokens if self._toolbox else 1 << 62)
        batches = [batching.batch_of(part, kept_size / whole_size, self.job.data.processor) for part in parts]
        return batches or [batching.padding_batch()]

    def _with_logprobs(self, batches: Batches, name: str, engine: Engine, adapters: bool) -> Batches:
        function = functools.partial(token_logprobs, temperature=self.settings.temperature)
        logprobs = engine.forward(batches, function, adapters, only_trained_rows=True)
        return [batch.with_columns(by_token={name: values}) for batch, values in zip(batches, logprobs, strict=True)]

    def score(self, step: Step, answers: Sequence[Any]) -> tuple[Batches, dict[str, float]]:
        """Score the episodes of `play(step)`, or the token ids of one answer to each of `prompts(step)`.

        Returns this rank's batches for `GrpoLoss`, and figures for `Run.log`.
        """
        groups: list[list[Trained]] = []

        def judge() -> tuple[list[Summary], dict[str, list[float]]]:
            groups[:], summaries = self._judge(step, self._as_episodes(step, answers))
            return summaries, dict(self._scoring.figures) if self._scoring else {}

        try:
            summaries, logged = zip(*on_all_ranks(judge), strict=True)
        finally:
            self._close_scoring()
        batches = self._batches(step, groups)
        if self.settings.iterations > 1:
            batches = self._with_logprobs(batches, "sampled", self.engine, adapters=True)
        if self.settings.beta:
            batches = self._with_logprobs(batches, "reference", self.frozen or self.engine, adapters=bool(self.frozen))
        has_several_rewards = len(self.metrics.scorers) > 1
        figures = step_figures(list(itertools.chain(*summaries)), logged, bool(self._toolbox), has_several_rewards)
        self._watch.see(figures)
        return batches, figures

    def write_files(self, log: MetricsLog) -> None:
        log.add_samples(ROLLOUTS_FILE, self.unwritten)
        self.unwritten = []

    def close(self) -> None:
        self._close_scoring()
        vars(self).pop("metrics", None)  # it may hold a reward model
        super().close()
