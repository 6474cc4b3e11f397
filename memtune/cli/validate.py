"""Check a config and its overrides without training. `memtune preview` checks the data."""

import argparse

from memtune.cli.launch import add_config_arguments, config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="the same as --config")
    add_config_arguments(parser, required=False)


def run(arguments: argparse.Namespace) -> None:
    from memtune.data.corpus import source_settings
    from memtune.engine.model import Model
    from memtune.errors import UserError, notice
    from memtune.plan.estimate import Planner
    from memtune.runtime.device import parse_device

    if arguments.config and arguments.file:
        arguments.overrides = [arguments.file, *arguments.overrides]
    if not (arguments.config or arguments.file):
        raise UserError("Name the config to check: memtune validate CONFIG [key=value ...]")
    arguments.config = arguments.config or arguments.file
    config = config_from(arguments)
    source_settings(config.dataset)
    estimate = Planner(Model(config, shape_only=True), parse_device(config.device)).estimate(config)
    for message in estimate.savers.notices:
        notice(message)
    print(f"{arguments.config} is valid.")
