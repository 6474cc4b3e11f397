"""What memtune knows of distillation."""

import dataclasses
from typing import TYPE_CHECKING, ClassVar

from memtune.config.fields import with_values
from memtune.config.schema import Config, DistillationConfig, LoraConfig
from memtune.data.rows.samples import SampleShape
from memtune.errors import UserError, notice
from memtune.loading.task import Task
from memtune.methods.base import Method
from memtune.methods.second_model import SecondModel, inference_config, other_model

if TYPE_CHECKING:
    from memtune.data.row_format import RowFormat
    from memtune.generation.sampling import Sampling
    from memtune.loading.model import ModelSpec
    from memtune.losses.loss import Loss
    from memtune.methods.annotator import BatchAnnotator


class Distillation(Method):
    section, summary, recipe_file = "distillation", "learning from a teacher", "distillation.py"
    recipes: ClassVar = {"knowledge_distillation": None}
    may_train_on_input, perplexity_figure = True, "cross_entropy"
    second_model_place_key = "distillation.offload_teacher"
    task, loss_figures = Task(allows_dropout=False), ("cross_entropy", "divergence")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert config.distillation is not None
        self._settings = config.distillation
        self.other_models = {"distillation.teacher": self._settings.teacher}
        if self._settings.on_policy:
            self.shape = SampleShape(answers=1, answer_tokens=self._settings.max_new_tokens)
            self.task = Task(answer_tokens=self._settings.max_new_tokens, allows_dropout=False)
            self.repeats_short_answers = False

    def check(self) -> None:
        if not self._settings.teacher:
            raise UserError("No teacher is set. Add distillation.teacher=HUB_ID_OR_FOLDER.")
        if self._settings.on_policy and self.config.dataset.train_on_input:
            raise UserError("dataset.train_on_input has no meaning with distillation.on_policy. Set it to false.")
        if not self._settings.on_policy and self._settings.max_new_tokens != DistillationConfig().max_new_tokens:
            notice("distillation.max_new_tokens does nothing without distillation.on_policy=true.")
        super().check()

    def row_format(self) -> "RowFormat":
        from memtune.data.row_format import RowFormat
        from memtune.data.tokens.prompt_rows import PromptEncoder

        return RowFormat(PromptEncoder, shape=self.shape) if self._settings.on_policy else RowFormat()

    def sampling(self) -> "Sampling | None":
        from memtune.generation.sampling import Sampling

        return Sampling(self._settings.max_new_tokens, temperature=1.0) if self._settings.on_policy else None

    def loss_and_annotator(self) -> tuple["Loss", "BatchAnnotator"]:
        from memtune.methods.distillation.loss import DistillationLoss
        from memtune.methods.distillation.teacher import Teacher

        teacher = Teacher()
        return DistillationLoss(self.config, teacher), teacher

    def second_model(self, model: "ModelSpec", on_host: bool) -> SecondModel:
        config, settings = self.config, self._settings
        teacher = dataclasses.replace(other_model(config, settings.teacher), overrides=settings.teacher_overrides)
        lora = LoraConfig(quantize_base=True, quantize_experts=True) if settings.quantize_teacher else None
        frozen = inference_config(config, teacher, lora, settings.offload_teacher)
        longest = self.shape.longest_example(config.dataset.max_seq_len)
        return SecondModel(with_values(frozen, {"dataset.max_seq_len": longest}), keeps_head=True)
