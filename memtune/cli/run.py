"""Train. With --nproc_per_node, or any other option for torchrun, the recipe runs under torchrun."""

import argparse
import contextlib
import gc
import os
import runpy
import signal
import sys
from types import FrameType

from memtune.cli.launch import add_config_arguments, config_from
from memtune.config.catalog import RECIPES, find_recipe
from memtune.errors import RunFailed, UserError, log

_TORCHRUN_VALUES = (
    "nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port", "local_addr", "rdzv_backend", "rdzv_endpoint",
    "rdzv_id", "rdzv_conf", "max_restarts", "monitor_interval", "log_dir", "redirects", "tee", "local_ranks_filter", "role",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="a built-in recipe's name, or a .py file")
    add_config_arguments(parser)
    group = parser.add_argument_group("options for torchrun")
    for name in _TORCHRUN_VALUES:
        group.add_argument(*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), metavar="X")
    group.add_argument("--standalone", action="store_true")


def _check_mode(arguments: argparse.Namespace, under_torchrun: bool) -> None:
    recipe, config = RECIPES.get(arguments.recipe), config_from(arguments)
    if recipe is None:
        return
    if recipe.lora != bool(config.lora):
        other = arguments.recipe.replace(*(("lora", "full") if recipe.lora else ("full", "lora")))
        has, fix = ("has no", "add lora.rank=8") if recipe.lora else ("has a", "add lora=null")
        raise UserError(f"The config {arguments.config} {has} lora section. Run {other}, or {fix}.")
    if recipe.distributed and not under_torchrun:
        raise UserError(f"{arguments.recipe} runs on several devices. Say how many: memtune run --nproc_per_node 2 ...")
    if under_torchrun and not recipe.distributed:
        other = arguments.recipe.replace("single_device", "distributed")
        raise UserError(f"{arguments.recipe} trains on one device. Run {other}, or leave out torchrun's options.")


def _pass_to_ranks(number: int, frame: FrameType | None) -> None:
    import psutil

    if not (children := psutil.Process().children()):
        raise KeyboardInterrupt
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.send_signal(number)


def _torchrun(options: list[str], command: list[str]) -> None:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    # torchrun would kill the ranks 30 seconds after these signals, which is too soon to save a large model.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _pass_to_ranks)
    try:
        main([*options, "--signals-to-handle=SIGHUP,SIGQUIT", *command])
    except ChildFailedError as error:
        # A rank that loses its peer fails too, so a user's mistake or a kill is the likelier cause.
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        rank = max(statuses, key=lambda rank: (statuses[rank] == 2, statuses[rank] != -15, statuses[rank] < 0))
        failure = error.failures[rank]
        if failure.exitcode in (2, 130):  # the rank has said what is wrong, or the user pressed Ctrl-C
            raise SystemExit(failure.exitcode) from None
        ending = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed, with the error above"
        raise RunFailed(f"Rank {rank} {ending}, so all ranks were stopped.") from None


def run(arguments: argparse.Namespace) -> None:
    # Full collections while torch and its compiler load cost over a second.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    command = [str(find_recipe(arguments.recipe)), "--config", arguments.config, *arguments.overrides]
    options = [f"--{name}={value}" for name in _TORCHRUN_VALUES if (value := getattr(arguments, name)) is not None]
    alone = all(option.startswith("--nproc_per_node") for option in options)
    if arguments.standalone or (options and alone):  # picks a free port, so that runs on one machine do not collide
        options.append("--standalone")
    sys.path.insert(0, os.path.dirname(os.path.abspath(command[0])))  # as `python` does, for the files beside a recipe
    log.disabled = bool(options)  # the first rank will say the same
    _check_mode(arguments, under_torchrun=bool(options))
    if options:
        return _torchrun(options, command)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
