"""Writing a finished run's `model/` or `adapter/`."""

import functools
from pathlib import Path

import torch

from memtune.checkpoint import export
from memtune.checkpoint.description import Vocabulary
from memtune.checkpoint.files import finite, whole_folder
from memtune.checkpoint.saved import Checkpoint, Progress, list_checkpoints
from memtune.data.loader import Data
from memtune.data.tokenizer import has_tokenizer, open_tokenizer
from memtune.engine.engine import Engine
from memtune.errors import notice
from memtune.run.folder import record_finish
from memtune.runtime import ranks


def _read_present(engine: Engine, name: str) -> torch.Tensor:
    tensor = engine.tensor(name)
    return finite(name, tensor) if engine.model.shapes[name].requires_grad else tensor


def _read_whole(checkpoint: Checkpoint, engine: Engine, name: str) -> torch.Tensor:
    shape = engine.model.shapes[name]
    return checkpoint.read(name, range(len(shape)), shape.dtype) if shape.requires_grad else engine.tensor(name)


def export_result(engine: Engine, data: Data, progress: Progress) -> Path:
    """All ranks call this, and the first one writes."""
    model, held, folder = engine.model, engine.config.validation, Path(engine.config.output_dir)
    read: export.Reader = functools.partial(_read_present, engine)
    best = list_checkpoints(folder).get(progress.best_step or 0)
    if held and held.keep_best and best and progress.best_step != progress.step:
        notice(f"Exporting step {progress.best_step}, which had the best validation loss.")
        read = functools.partial(_read_whole, Checkpoint(best), engine)
    tokenizer = data.tokenizer
    if tokenizer is None and model.folder and has_tokenizer(model.folder):
        tokenizer = open_tokenizer(str(model.folder), engine.config.model.trust_remote_code)
    vocabulary = Vocabulary(tokenizer, data.end_token)
    target = folder / ("adapter" if model.lora else "model")
    with whole_folder(target) as partial:
        if ranks.rank():  # it only lends its shards, in the order that the first rank asks for them
            parts = [] if model.lora else model.parts(export.plain_model(model, model.decoder.dtype)[1])
            for name in model.trained_names.values() if model.lora else (name for part in parts for name in part.names):
                read(name)
        elif model.lora:
            export.write_adapter(partial, model, vocabulary, read)
        else:
            export.write_model(partial, model, vocabulary, model.decoder.dtype, read)
    if not ranks.rank():
        record_finish(engine.config, progress.step)
    return target
