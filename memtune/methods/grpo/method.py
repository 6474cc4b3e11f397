"""What memtune knows of GRPO."""

import dataclasses
import operator
import os
from typing import TYPE_CHECKING, ClassVar

from memtune.agents.settings import AgentSettings
from memtune.config.fields import with_values
from memtune.config.functions import code_of_the_run, function_name, refuse_taken_names
from memtune.config.schema import Config, DatasetConfig, GrpoConfig
from memtune.data.rows.samples import SampleShape
from memtune.errors import UserError, notice
from memtune.loading.task import Task
from memtune.methods.base import Method
from memtune.methods.second_model import SecondModel, inference_config, other_model, rounded_alike

if TYPE_CHECKING:
    from memtune.agents.toolbox import Toolbox
    from memtune.data.row_format import RowFormat
    from memtune.generation.sampling import Sampling
    from memtune.loading.model import ModelSpec
    from memtune.losses.loss import Loss
    from memtune.methods.annotator import BatchAnnotator
    from memtune.runtime.calls import CallLimits
    from memtune.scoring.metrics import Metrics
    from memtune.scoring.scoring import Scores

_REWARD_MODEL_TOKENS = 2048  # the least in one of its micro-batches
ENVIRONMENT, REWARD_MODEL = "environment", "model"  # the names of the rewards that those give


def weighted_rewards(settings: GrpoConfig, scores: "Scores") -> dict[int, float]:
    """Each answer's reward, by its number: the sum of those that apply to it. An answer to which none does is left out."""
    names, given = map(function_name, settings.rewards), settings.reward_weights or [1.0] * len(settings.rewards)
    weights = dict(zip(names, given, strict=True))
    weights |= {
        name: 1.0 for name, key in ((ENVIRONMENT, settings.environment), (REWARD_MODEL, settings.reward_model)) if key
    }
    totals: dict[int, float] = {}
    for name, weight in weights.items():
        for number, score in scores.get(name, {}).items():
            totals[number] = totals.get(number, 0) + weight * score
    return dict(sorted(totals.items()))


class Grpo(Method):
    section, summary, recipe_file = "grpo", "learning from rewards", "grpo.py"
    recipes: ClassVar = {"grpo": None}
    has_validation_loss = False  # its loss says little, and its rewards are scored as metrics are
    rewards_key = "grpo.rewards"
    rate_factor, repeats_short_answers = 0.05, False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert config.grpo is not None
        self._settings = grpo = config.grpo
        turns = grpo.max_turns if grpo.tools or grpo.environment else 0
        self.shape = SampleShape(answers=grpo.generations, answer_tokens=grpo.max_new_tokens, turns=turns)
        self.task = Task(answer_tokens=0 if turns else grpo.max_new_tokens, allows_dropout=False)
        self.other_models = {"grpo.reward_model": grpo.reward_model} if grpo.reward_model else {}
        self.updates_per_step, self.rewards, self.holds_start = grpo.iterations, grpo.rewards, bool(grpo.beta)

    def changes_scores(self, key: str) -> bool:
        return any(f"grpo.{name}" in key for name in ("reward", "tools", "environment", "max_turns"))

    def check(self) -> None:
        grpo, validation = self._settings, self.config.validation
        if not (grpo.rewards or grpo.environment or grpo.reward_model):
            raise UserError("grpo.rewards is empty. Name a metric such as exact_match, or my_file.py:function.")
        if grpo.reward_weights and len(grpo.reward_weights) != len(grpo.rewards):
            raise UserError(
                f"grpo.reward_weights has {len(grpo.reward_weights)} numbers, and grpo.rewards has {len(grpo.rewards)}. "
                "Give one for each."
            )
        if len(set(grpo.rewards)) < len(grpo.rewards):
            raise UserError("grpo.rewards names a reward twice. To make it count more, use grpo.reward_weights.")
        if grpo.iterations == 1 and (grpo.epsilon != GrpoConfig().epsilon or grpo.epsilon_high):
            notice("grpo.epsilon and epsilon_high do nothing with grpo.iterations=1, where every ratio is 1.")
        if not self.shape.turns and grpo.max_turns != GrpoConfig().max_turns:
            notice("grpo.max_turns does nothing without grpo.tools or grpo.environment.")
        # `reward` is the weighted sum, so only a reward that stands alone may have that name.
        other_metrics = [name for name in validation.metrics if name not in grpo.rewards] if validation else []
        refuse_taken_names(other_metrics, ["reward"], "validation.metrics")
        if len(grpo.rewards) > 1 or grpo.environment or grpo.reward_model:
            refuse_taken_names(grpo.rewards, ["reward"], "grpo.rewards")
        super().check()

    def keep_choices_of(self, earlier: Config) -> None:
        if earlier.grpo and earlier.grpo.mask_cut_off is None and self._settings.mask_cut_off:
            self._settings.mask_cut_off = None
            notice("This run began by training on answers that were cut off, and goes on so.")

    def agent(self) -> AgentSettings | None:
        grpo = self._settings
        settings = AgentSettings("grpo", grpo.tools, grpo.environment, grpo.max_turns, self.config.dataset.max_seq_len)
        return settings if self.shape.turns else None

    def call_limits(self) -> "CallLimits":
        from memtune.runtime.calls import CallLimits

        grpo = self._settings
        return CallLimits(grpo.timeout, grpo.retries, grpo.concurrency, grpo.threads, grpo.generations)

    def reward_model(self, on_host: bool) -> SecondModel | None:
        """It makes one pass in a step, so streaming it costs little. Each rank scores its own answers with its own copy."""
        if not (source := self._settings.reward_model):
            return None
        config = inference_config(self.config, other_model(self.config, source), None, None if on_host else "host")
        longest = max(self.shape.longest_example(self.config.dataset.max_seq_len), _REWARD_MODEL_TOKENS)
        copies = {"data_parallel": "replicate"} if "LOCAL_RANK" in os.environ else {}
        config = dataclasses.replace(config, dataset=DatasetConfig(max_seq_len=longest), **copies)  # type: ignore[arg-type]
        return SecondModel(config, task=Task(["reward"], allows_dropout=False))

    def add_rewards(self, metrics: "Metrics", toolbox: "Toolbox | None") -> None:
        from memtune.methods.grpo.reward_model import shared_reward_model
        from memtune.runtime.device import is_host, parse_device
        from memtune.scoring.scoring import Form, Scorer

        metrics.add(self.rewards, self.rewards_key, are_rewards=True)
        if toolbox and toolbox.has_reward:
            metrics.add_scorer(
                ENVIRONMENT, Scorer(operator.attrgetter("get_reward"), "grpo.environment", Form.ENVIRONMENT)
            )
        if second := self.reward_model(is_host(parse_device(self.config.device))):
            metrics.add_scorer(REWARD_MODEL, Scorer(shared_reward_model(second), "grpo.reward_model", Form.ALL_ANSWERS))
        elif not (self.rewards or (toolbox and toolbox.has_reward)):
            raise UserError("grpo.environment has no `get_reward`, and grpo.rewards is empty. Add either.")

    def row_format(self) -> "RowFormat":
        from memtune.data.row_format import RowFormat
        from memtune.data.tokens.prompt_rows import PromptEncoder
        from memtune.data.tokens.prompts import Prompter

        tools = toolbox.schemas if (toolbox := self.toolbox(code_of_the_run())) else None
        return RowFormat(PromptEncoder.offering(tools), Prompter.offering(tools), self.shape)

    def loss_and_annotator(self) -> tuple["Loss", "BatchAnnotator"]:
        from memtune.methods.annotator import BatchAnnotator
        from memtune.methods.grpo.loss import GrpoLoss

        return GrpoLoss(self.config), BatchAnnotator()

    def second_model(self, model: "ModelSpec", on_host: bool) -> SecondModel | None:
        """The starting model, for the KL term. It makes one pass in a step, so streaming it costs little."""
        config = self.config
        if not self._settings.beta or model.is_base_without_adapters:
            return None
        place = config.offload_weights if config.offload_weights == "disk" or on_host else "host"
        start = inference_config(config, config.model, config.lora, place)
        longest = self.shape.longest_example(config.dataset.max_seq_len)
        return SecondModel(with_values(rounded_alike(start, config), {"dataset.max_seq_len": longest}))

    def sampling(self) -> "Sampling":
        from memtune.generation.sampling import Sampling

        grpo = self._settings
        return Sampling(grpo.max_new_tokens, grpo.temperature, grpo.top_p, grpo.top_k, batch_size=grpo.answers_at_once)

    def total_scores(self, scores: "Scores") -> "Scores":
        return {"reward": weighted_rewards(self._settings, scores)}

    def configs_for_other_data(self) -> list[Config]:
        """Try the data as supervised rows first, since rows that have answers give a plain loss. An agent always plays."""
        return [self.config] if self.shape.turns else [self.as_supervised(), self.config]
