"""Check a config and its overrides without training. `memtune preview` checks the data."""

import argparse
from pathlib import Path

from memtune.cli.launch import add_config_or_file, config_from
from memtune.methods.registry import method_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_or_file(parser)


def run(arguments: argparse.Namespace) -> None:
    from memtune.api.choices import for_model
    from memtune.api.model import Model
    from memtune.config import catalog, syntax, torchtune
    from memtune.config.functions import code_of_the_run
    from memtune.data.batching.mixing import source_settings
    from memtune.engine.savers import step_device
    from memtune.errors import notice
    from memtune.hub.download import is_hub_id
    from memtune.optim.groups import Optimizers
    from memtune.plan.estimate import Planner
    from memtune.runtime.device import parse_device
    from memtune.scoring.metrics import Metrics

    config = config_from(arguments)
    source_settings(config.dataset)
    method, code = method_of(config), code_of_the_run()
    Metrics(config.validation.metrics if config.validation else [], "validation.metrics", code=code)
    Metrics(method.rewards, method.rewards_key, code=code)
    method.toolbox(code)
    source, device = config.model.source, parse_device(config.device)
    # A torchtune config names the folder that a download will fill.
    to_come = not (is_hub_id(source) or Path(source).expanduser().exists())
    if to_come and torchtune.is_torchtune(syntax.read_file(catalog.find_config(arguments.config))):
        Optimizers(config, step_device(config, device, sharded=False))
        notice(
            f"{source} does not exist, so nothing was checked against the model. `memtune download --output-dir` fills it."
        )
    else:
        model = Model(config, shape_only=True)
        for message in Planner(model, device).estimate(for_model(config, model)).savers.notices:
            notice(message)
    print(f"{arguments.config} is valid.")
