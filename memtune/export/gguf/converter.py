"""The commands that give a model to llama.cpp's own converter, for when memtune cannot write it."""

import itertools
import os
import shlex
from pathlib import Path

from memtune.checkpoint.saved import Checkpoint
from memtune.loading.model import ModelSpec

_OUTTYPES = ("f32", "f16", "bf16", "q8_0")  # the converter writes these itself


def _source(model: ModelSpec) -> list[str]:
    """The arguments with which `memtune export` opens this very model."""
    config = model.config.model
    trust = ["--trust-remote-code"] if config.trust_remote_code else []
    saved = model.trained if isinstance(model.trained, Checkpoint) else model.adapter
    return [str(saved.folder), "--base", config.source, *trust] if saved else [config.source, *trust]


def _unused_beside(target: Path, label: str, suffix: str = "") -> str:
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (target.with_name(f"{target.stem}-{label}{ending}{suffix}") for ending in endings)
    return str(next(path for path in paths if not os.path.lexists(path)))


def converter_advice(model: ModelSpec, target: Path, quantization: str, unquantized: str) -> str:
    """A type that the converter lacks is made by llama-quantize, from a file of the type `unquantized`."""
    target, is_direct = target.absolute(), quantization in _OUTTYPES
    folder = _unused_beside(target, "merged")
    outtype = quantization if is_direct else unquantized
    outfile = str(target) if is_direct else _unused_beside(target, outtype, ".gguf")
    dtype = ["--dtype", "fp32"] if outtype in ("f32", "f16") else []  # bf16 would round away digits that these keep
    commands = [
        ["memtune", "export", *_source(model), "--to", folder, *dtype],
        ["python", "convert_hf_to_gguf.py", folder, "--outfile", outfile, "--outtype", outtype],
        *([] if is_direct else [["llama-quantize", outfile, str(target), quantization]]),
    ]
    return (
        "Try convert_hf_to_gguf.py, from llama.cpp's source. It checks fewer settings, so compare the file's answers with "
        "the folder's:" + "".join(f"\n  {shlex.join(command)}" for command in commands)
    )
