"""Loss and perplexity over the trained tokens: of the config's validation data if it has any, else of its data."""

import argparse
import dataclasses
import json
import math
import re
import tempfile
from pathlib import Path

from memtune.cli.launch import add_config_arguments, add_trust_argument
from memtune.errors import UserError, notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a run, checkpoint, adapter or model; default: the config's model")
    add_config_arguments(parser, required=False)
    add_trust_argument(parser)
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> None:
    from memtune.checkpoint.results import UNRECORDED, open_result
    from memtune.config import Config, load_config, to_yaml
    from memtune.data import summary
    from memtune.data.loader import Data
    from memtune.engine.engine import Engine
    from memtune.engine.model import Model
    from memtune.losses import CrossEntropy
    from memtune.plan.estimate import Planner
    from memtune.run.preflight import apply_budget
    from memtune.runtime.device import claim_device
    from memtune.runtime.progress import progress_bar

    source, overrides = arguments.model, arguments.overrides
    if source and "=" in source and not Path(source).exists():
        source, overrides = None, [source, *overrides]
    if not (source or arguments.config):
        raise UserError("Name a model to evaluate, or give --config.")
    if source and (idle := [text for text in overrides if re.match(r"~?(model|lora)\b", text)]):
        fix = "Use --trust-remote-code." if "trust_remote_code" in idle[0] else "Leave it out."
        raise UserError(f"{idle[0]} cannot change {source}, which is evaluated as it is. {fix}")
    result = open_result(source, arguments.trust_remote_code) if source else None
    if any(override.startswith("dataset.source=") for override in overrides):  # that data, not a share of it
        overrides = ["validation=null", "~dataset.max_rows", "~dataset.split", "~dataset.name", *overrides]
    with tempfile.TemporaryDirectory() as scratch:
        name = arguments.config or Path(scratch) / "config.yaml"
        if result and not arguments.config:
            # The run's optimizer may be missing here, and its budget has chosen its savers already.
            untrained = dataclasses.replace(
                result.config, optimizer=Config().optimizer, param_groups=[], memory_budget=None
            )
            Path(name).write_text(to_yaml(untrained), "utf-8")
        config = load_config(name, overrides)
        config.model.trust_remote_code |= arguments.trust_remote_code
        if config.dataset.source == UNRECORDED:
            raise UserError("Name the data to evaluate on: dataset.source=FILE.")
        config.output_dir = config.output_dir if Path(config.output_dir).is_dir() else scratch
        if result:
            config = result.config = dataclasses.replace(config, model=result.config.model, lora=result.config.lora)
        data = Data(config, result.vocabulary().tokenizer if result else None)
        for line in summary.losses(data):
            notice(line)
        model = result.model() if result else Model(config, data.vocabulary)
        if config.memory_budget:
            apply_budget(Planner(model, claim_device(config.device)), config)
        engine = Engine(model, config)
        rows = data.held_out or data.training
        steps = progress_bar(data.in_order(rows), total=-(-len(rows) // data.rows_per_step), leave=False)
        loss = engine.evaluate(steps, CrossEntropy(config))
        engine.close()
    figures = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "examples": len(rows.corpus)}
    print(
        json.dumps(figures)
        if arguments.json
        else "Loss {loss:.4f}, perplexity {perplexity:.2f}, over {examples:,} examples.".format(**figures)
    )
