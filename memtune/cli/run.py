"""Train. With --nproc_per_node, or any other option for torchrun, the recipe runs under torchrun."""

import argparse
import atexit
import functools
import gc
import os
import runpy
import sys

from memtune.cli.launch import add_config_arguments, config_from
from memtune.cli.torchrun import TORCHRUN_OPTIONS, run_on_ranks
from memtune.config import Config
from memtune.errors import UserError, log
from memtune.methods.recipes import RECIPES, TORCHTUNE_NAMES, find_recipe
from memtune.methods.registry import settle_method


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="a built-in recipe's name, or a .py file")
    add_config_arguments(parser)
    group = parser.add_argument_group("options for torchrun")
    for name in TORCHRUN_OPTIONS:
        group.add_argument(*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), metavar="X")
    group.add_argument("--standalone", action="store_true")


def _check_mode(arguments: argparse.Namespace, config: Config, under_torchrun: bool) -> None:
    recipe = RECIPES.get(arguments.recipe)
    if recipe is None:
        return
    settle_method(config, recipe.method.section)
    if recipe.lora not in (None, bool(config.lora)):
        other = arguments.recipe.replace(*(("lora", "full") if recipe.lora else ("full", "lora")))
        has, fix = ("has no", "add lora.rank=16") if recipe.lora else ("has a", "add lora=null")
        raise UserError(f"The config {arguments.config} {has} lora section. Run {other}, or {fix}.")
    if recipe.distributed and not under_torchrun:
        raise UserError(f"{arguments.recipe} runs on several devices. Say how many: memtune run --nproc_per_node 2 ...")
    if under_torchrun and not recipe.distributed:
        other = arguments.recipe.replace("single_device", "distributed")
        raise UserError(f"{arguments.recipe} trains on one device. Run {other}, or leave out torchrun's options.")


@functools.cache
def _collect_once() -> None:
    """Collect garbage once at exit. Python's shutdown would scan torch's objects several times, which takes over a second."""
    gc.collect()
    gc.freeze()


def collect_garbage_rarely() -> None:
    """Full collections while torch and its compiler load cost over a second."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_collect_once)


def run(arguments: argparse.Namespace) -> None:
    collect_garbage_rarely()
    given, arguments.recipe = arguments.recipe, TORCHTUNE_NAMES.get(arguments.recipe, arguments.recipe)
    command = [str(find_recipe(arguments.recipe)), "--config", arguments.config, *arguments.overrides]
    options = [f"--{name}={value}" for name in TORCHRUN_OPTIONS if (value := getattr(arguments, name)) is not None]
    alone = all(option.startswith("--nproc_per_node") for option in options)
    if arguments.standalone or (options and alone):  # picks a free port, so that runs on one machine do not collide
        options.append("--standalone")
    sys.path.insert(0, os.path.dirname(os.path.abspath(command[0])))  # as `python` does, for the files beside a recipe
    log.disabled = bool(options)  # the first rank will say the same
    config = config_from(arguments)
    if given in TORCHTUNE_NAMES and not config.quantize_aware:
        raise UserError(f"{given} needs a format to train for. Add quantize_aware=int4, or quantize_aware=q4_0.")
    _check_mode(arguments, config, under_torchrun=bool(options))
    if options:
        return run_on_ranks(options, command, config.output_dir, restarts=alone)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
