"""What the rest of memtune asks of a training method.

No file that defines a method imports torch. So the parts that need it are imported by the functions that return them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from memtune.agents.settings import AgentSettings
from memtune.config.functions import UserCode, function_name, refuse_taken_names
from memtune.config.schema import Config
from memtune.data.rows.samples import SampleShape
from memtune.errors import UserError
from memtune.loading.task import Task
from memtune.methods.second_model import SecondModel

if TYPE_CHECKING:
    from memtune.agents.toolbox import Toolbox
    from memtune.data.row_format import RowFormat
    from memtune.data.tokens.prompts import Prompter
    from memtune.generation.sampling import Sampling
    from memtune.loading.model import ModelSpec
    from memtune.losses.loss import Loss
    from memtune.methods.annotator import BatchAnnotator
    from memtune.runtime.calls import CallLimits
    from memtune.scoring.metrics import Metrics
    from memtune.scoring.scoring import Scores


class Method:
    """A method, with the settings that one config gives it. By default it reads its rows as supervised training does."""

    section: ClassVar[str | None]  # the name of its section in the config
    summary: ClassVar[str]  # for `memtune ls`
    recipe_file: ClassVar[str]  # in recipes/, with `{devices}` if several devices have a file of their own
    recipes: ClassVar[Mapping[str, bool | None]]  # each name, and whether it is for LoRA. None serves either way.
    may_train_on_input: ClassVar[bool] = False
    has_validation_loss: ClassVar[bool] = True
    perplexity_figure: ClassVar[str | None] = None  # the figure that is a cross-entropy, and so gives a perplexity
    second_model_place_key: ClassVar[str | None] = None  # the key that says where the second model's weights are kept
    rewards_key: ClassVar[str] = ""  # empty if it has no rewards

    # For the settings that a config leaves open.
    rate_factor = 1.0  # its learning rate, as a share of supervised training's
    repeats_short_answers = True  # short answers, or labels, are worth more epochs

    # The facts that depend on the settings. A subclass sets them in its `__init__`.
    shape = SampleShape()
    task = Task()
    updates_per_step = 1  # optimizer steps in one step of its built-in recipe
    loss_figures: Sequence[str] = ()  # the figures that its loss gives in validation, besides `loss`
    rewards: Sequence[str] = ()  # metrics that score every answer, whether or not the user asks for others
    other_models: Mapping[str, str] = {}  # the other models that it reads, by the config keys that name them
    compares_with_start = False  # Its loss needs the starting model's outputs, which a run may have saved.
    holds_start = False  # It runs the starting model at every step.

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def has_score_head(self) -> bool:
        return self.task.labels is not None

    @property
    def name(self) -> str:
        """What to call it in a sentence."""
        return self.section or "supervised training"

    def changes_scores(self, key: str) -> bool:
        """Whether a change to this setting makes the scores of earlier steps unfit for comparison."""
        return f"{self.section}." in key

    def check(self) -> None:
        """Refuse settings that contradict each other, and give a notice for those that do nothing."""
        if self.config.dataset.train_on_input and not self.may_train_on_input:
            raise UserError(f"dataset.train_on_input has no meaning beside a {self.section} section. Set it to false.")
        validation = self.config.validation
        if validation:
            functions = [reference for reference in validation.metrics if ":" in reference]
            refuse_taken_names(functions, self.loss_figures, "validation.metrics")
        if validation and validation.best_by not in (None, *self.best_step_figures()):
            names = ", ".join(self.best_step_figures())
            raise UserError(f"validation.best_by is '{validation.best_by}'. Use one of: {names}.")

    def best_step_figures(self) -> list[str]:
        """The names of the figures that can choose the best step. The first does so by default."""
        names = list(map(function_name, self.config.validation.metrics if self.config.validation else []))
        names.append("loss" if self.has_validation_loss else "reward")
        return [*names, "accuracy"] if "accuracy" in self.loss_figures else names

    def row_format(self) -> "RowFormat":
        from memtune.data.row_format import RowFormat

        return RowFormat()

    def loss_and_annotator(self) -> tuple["Loss", "BatchAnnotator"]:
        """Returns the method's loss, and the annotator that adds the columns which that loss reads to validation batches."""
        raise NotImplementedError

    def second_model(self, model: "ModelSpec", on_host: bool) -> SecondModel | None:
        """Returns the frozen model that is loaded beside `model`, if any. `on_host` says that the run has no accelerator."""
        return None

    def reward_model(self, on_host: bool) -> SecondModel | None:
        """Returns the frozen model that scores its answers, if any."""
        return None

    def agent(self) -> AgentSettings | None:
        """Returns the tools and the environment with which its model answers, if it has any."""
        return None

    def call_limits(self) -> "CallLimits":
        from memtune.runtime.calls import CallLimits

        return CallLimits()

    def toolbox(self, code: UserCode) -> "Toolbox | None":
        from memtune.agents.toolbox import Toolbox

        return Toolbox(settings, code) if (settings := self.agent()) else None

    def add_rewards(self, metrics: "Metrics", toolbox: "Toolbox | None") -> None:
        """Add all that scores every answer. This may load a model, so all ranks must call it together."""

    def sampling(self) -> "Sampling | None":
        """Returns the settings with which the method generates between steps, or None if it does not."""
        return None

    def total_scores(self, scores: "Scores") -> "Scores":
        """Returns the scores that the method derives from `scores`, which include those of its `rewards`."""
        return {}

    def keep_choices_of(self, earlier: Config) -> None:
        """Fill in what the config's section leaves open with what the run chose when it began."""

    def with_labels(self, labels: list[str]) -> Config:
        """The config, with the labels that the data has."""
        raise NotImplementedError

    def configs_for_other_data(self) -> list[Config]:
        """The ways to read data that a result was not trained on, in the order in which `eval` tries them."""
        return [self.config]

    def result_prompter(self, trained_on_chat: bool | None, has_system_prompt: bool, raw: bool) -> type["Prompter"]:
        """Returns the class with which `generate` makes prompts for a result of this method."""
        from memtune.data.tokens.prompts import Prompter

        return Prompter

    def as_supervised(self) -> Config:
        no_section: dict[str, Any] = {self.section: None} if self.section else {}
        return dataclasses.replace(self.config, **no_section)

    def applied_to(self, other: "Method") -> Config:
        """Another method's config, with this one's section in the place of its own."""
        own_section: dict[str, Any] = {self.section: getattr(self.config, self.section)} if self.section else {}
        return dataclasses.replace(other.as_supervised(), **own_section)
