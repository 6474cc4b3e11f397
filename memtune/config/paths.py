"""Making a config's paths absolute, so that a saved copy runs, resumes and exports from any folder."""

import glob
import os
from pathlib import Path
from typing import Any

from memtune.config.functions import with_absolute_path
from memtune.config.schema import DEMOS, SYNTHETIC, Config


def _absolute(name: Any) -> Any:
    return name and os.path.abspath(Path(str(name)).expanduser())


def _if_on_disk(name: Any) -> Any:
    """A source may be a hub id instead."""
    if not name or name in (*DEMOS, SYNTHETIC):
        return name
    return _absolute(name) if Path(str(name)).expanduser().exists() or glob.has_magic(str(name)) else name


def anchor_paths(config: Config) -> None:
    config.output_dir, config.offload_dir = _absolute(config.output_dir), _absolute(config.offload_dir)
    config.model.source = _if_on_disk(config.model.source)
    for source in (vars(config.dataset), *config.dataset.mix):
        for key, anchored in (("source", _if_on_disk), ("image_dir", _absolute), ("transform", with_absolute_path)):
            if source.get(key):
                source[key] = anchored(str(source[key]))
    if (template := config.dataset.chat_template) and os.path.exists(template):
        config.dataset.chat_template = os.path.abspath(template)
    if config.validation:
        config.validation.source = _if_on_disk(config.validation.source)
        config.validation.metrics = list(map(with_absolute_path, config.validation.metrics))
    if config.preference:
        config.preference.reference = _if_on_disk(config.preference.reference)
    if config.distillation:
        config.distillation.teacher = _if_on_disk(config.distillation.teacher)
    if config.grpo:
        config.grpo.rewards = list(map(with_absolute_path, config.grpo.rewards))
    if config.lora:
        config.lora.init_from = _if_on_disk(config.lora.init_from)
