"""Write a Hugging Face folder from a run, a checkpoint or an adapter. Adapters are merged in, a tensor at a time."""

import argparse
import shutil
from pathlib import Path

from memtune.cli.launch import add_result_arguments
from memtune.config.sizes import format_size
from memtune.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    add_result_arguments(parser)
    parser.add_argument("--to", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--dtype", choices=("bf16", "fp32"), help="default: the type it was trained in")


def run(arguments: argparse.Namespace) -> None:
    from memtune.export.huggingface import plain_model, write_model
    from memtune.export.results import open_result
    from memtune.runtime.device import weight_dtype
    from memtune.runtime.files import whole_folder

    target = arguments.to.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{arguments.to} is not empty. Export to a new folder.")
    if target.is_mount() or target == Path.cwd():  # the finished folder takes the place of the empty one
        raise UserError(f"{arguments.to} is a mount point or the current folder. Export to {arguments.to / 'model'}.")
    result = open_result(arguments.source, arguments.trust_remote_code, arguments.base)
    model, dtype = result.model(), weight_dtype(arguments.dtype or result.config.dtype)
    _, plain = plain_model(model, dtype)
    size = sum(parameter.nbytes for parameter in plain.parameters())
    if size > (free := shutil.disk_usage(next(folder for folder in target.parents if folder.exists())).free):
        raise UserError(
            f"The model takes {format_size(size)}, and {format_size(free)} is free there. Export elsewhere."
        )
    with whole_folder(target) as partial:
        write_model(partial, model, result.vocabulary(), dtype)
    print(f"Model: {arguments.to}")
