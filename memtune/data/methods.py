"""How each method reads its rows."""

from typing import NamedTuple

from memtune.config.schema import Config
from memtune.data.examples import Encoder
from memtune.data.labels import LabelEncoder, LabelPrompter, NumberEncoder, RewardEncoder
from memtune.data.pairs import KtoEncoder, PairEncoder, PairPrompter
from memtune.data.prompts import PromptEncoder, Prompter

_BY_TASK = {"single_label": LabelEncoder, "regression": NumberEncoder, "reward": RewardEncoder}


class Readers(NamedTuple):
    encoder: type[Encoder]  # for training
    prompter: type[Prompter]  # for asking the model


def readers_for(config: Config) -> Readers:
    if config.preference:
        return Readers(KtoEncoder if config.preference.loss == "kto" else PairEncoder, PairPrompter)
    if config.classification:
        return Readers(_BY_TASK[config.classification.task], LabelPrompter)
    return Readers(PromptEncoder if config.grpo else Encoder, Prompter)
