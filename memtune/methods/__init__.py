"""The parts of the methods beyond supervised training. docs/methods.md describes them."""

from memtune.losses.classification import ClassificationLoss
from memtune.losses.distillation import DistillationLoss
from memtune.losses.grpo import GrpoLoss
from memtune.losses.preference import PreferenceLoss
from memtune.methods.reference import Reference
from memtune.methods.rollouts import Rollouts
from memtune.methods.teacher import Teacher

__all__ = ["ClassificationLoss", "DistillationLoss", "GrpoLoss", "PreferenceLoss", "Reference", "Rollouts", "Teacher"]
