"""The loss of each method's own recipe."""

from memtune.config.methods import method_of
from memtune.config.schema import Config
from memtune.losses.classification import ClassificationLoss
from memtune.losses.cross_entropy import CrossEntropy
from memtune.losses.distillation import DistillationLoss
from memtune.losses.grpo import GrpoLoss
from memtune.losses.loss import Loss
from memtune.losses.preference import PreferenceLoss

_LOSSES = {
    None: CrossEntropy,
    "preference": PreferenceLoss,
    "distillation": DistillationLoss,
    "classification": ClassificationLoss,
    "grpo": GrpoLoss,
}


def loss_for(config: Config) -> Loss:
    return _LOSSES[method_of(config)](config)
