"""The loss and the perplexity of a model on a config's data."""

import contextlib
import dataclasses
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from memtune.config import Config, load_config
from memtune.config.schema import PYTHON_ROWS
from memtune.data import summary
from memtune.data.loader import Data
from memtune.engine.engine import Engine
from memtune.errors import UserError, notice
from memtune.export.results import UNRECORDED, Result, open_result
from memtune.loading.model import Model
from memtune.losses import CrossEntropy
from memtune.plan.budget import within_budget
from memtune.plan.estimate import Planner
from memtune.runtime.device import claim_device
from memtune.runtime.progress import progress_bar

_OWN_FLAGS = {
    "model.trust_remote_code": "Use --trust-remote-code.",
    "model.source": "If its base has moved, use --base.",
}


def _config(result: Result | None, config_name: str | None, overrides: Sequence[str]) -> Config:
    """The named config, or else the one that the result was trained with. The model is always the result's."""
    if any(override.startswith("dataset.source=") for override in overrides):  # that data, not a share of it
        overrides = ["validation=null", "~dataset.max_rows", "~dataset.split", "~dataset.name", *overrides]
    if result is None:
        return load_config(str(config_name), overrides)
    # The run's optimizer may be missing here, and its budget has chosen its savers already.
    untrained = dataclasses.replace(result.config, optimizer=Config().optimizer, param_groups=[], memory_budget=None)
    config = load_config(config_name or untrained, ["matmul_dtype=auto", *overrides])  # as its export will run
    if config.dataset.source == PYTHON_ROWS and (held := config.validation) and held.source:  # which needs no rows
        dataset = dataclasses.replace(config.dataset, source=held.source, split=held.split or "train")
        config = dataclasses.replace(config, dataset=dataset, validation=None)
    return dataclasses.replace(config, model=result.config.model, lora=result.config.lora)


def measure_loss(
    source: str | None, config_name: str | None, overrides: Sequence[str], trust_remote_code: bool, base: str | None
) -> dict[str, float]:
    """On the validation data if there is any, and else on the data. With no `source`, the model is the config's."""
    if source and (idle := [text for text in overrides if re.match(r"~?(model|lora)\b", text)]):
        fix = _OWN_FLAGS.get(idle[0].partition("=")[0], "Leave it out.")
        raise UserError(f"{idle[0]} cannot change {source}, which is evaluated as it is. {fix}")
    result = open_result(source, trust_remote_code, base) if source else None
    config = _config(result, config_name, overrides)
    if trust_remote_code:
        config.model.trust_remote_code = True
    if config.dataset.source == UNRECORDED:
        raise UserError("Name the data to evaluate on: dataset.source=FILE.")
    data = Data(config, result.vocabulary().tokenizer if result else None)
    for line in summary.losses(data):
        notice(line)
    if result:
        model = dataclasses.replace(result, config=config).model(data.has_images)
    else:
        model = Model(config, data.vocabulary)
        model = model.seeing() if data.has_images else model
    if config.memory_budget:
        config = within_budget(Planner(model, claim_device(config.device)), config)
        data.set_batch_size(config.batch_size)
    rows = data.held_out or data.training
    with tempfile.TemporaryDirectory() as scratch:
        if not Path(config.output_dir).is_dir():  # disk offload must not leave a new folder behind
            config = dataclasses.replace(config, output_dir=scratch)
        with contextlib.closing(Engine(model, config)) as engine:
            steps = progress_bar(data.in_order(rows), total=-(-len(rows) // data.rows_per_step), leave=False)
            loss = engine.evaluate(steps, CrossEntropy(config))
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "examples": len(rows.corpus)}
