"""Loss and perplexity over the trained tokens: of the config's validation data if it has any, else of its data."""

import argparse
import json
from pathlib import Path

from memtune.cli.launch import add_config_arguments, add_result_arguments
from memtune.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a run, checkpoint, adapter or model; default: the config's model")
    add_config_arguments(parser, required=False)
    add_result_arguments(parser)
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> None:
    from memtune.evaluation.loss import measure_loss

    source, overrides = arguments.model, arguments.overrides
    if source and "=" in source and not Path(source).exists():
        source, overrides = None, [source, *overrides]
    if not (source or arguments.config):
        raise UserError("Name a model to evaluate, or give --config.")
    if arguments.base and not source:
        raise UserError("--base is for a run, a checkpoint or an adapter. With a config alone, set model.source.")
    figures = measure_loss(source, arguments.config, overrides, arguments.trust_remote_code, arguments.base)
    if arguments.json:
        print(json.dumps(figures))
    else:
        print("Loss {loss:.4f}, perplexity {perplexity:.2f}, over {examples:,} examples.".format(**figures))
