"""Writing a result as a Hugging Face folder or a GGUF file, with any adapter merged in."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from memtune.config.schema import ModelConfig
from memtune.errors import UserError, notice
from memtune.export.compressed import FORMATS
from memtune.export.gguf import check_quantization, need_gguf
from memtune.export.huggingface import write_model
from memtune.inference.opening import Result
from memtune.runtime.device import weight_dtype
from memtune.runtime.files import scratch_beside, whole_folder


def is_gguf(target: Path) -> bool:
    return target.suffix.lower() == ".gguf"


def check_target(to: Path, dtype: str | None, quantize: str | None) -> None:
    target = to.expanduser().resolve()
    if dtype not in (None, "bf16", "fp32"):
        raise UserError(f"dtype is '{dtype}'. Use bf16 or fp32.")
    if dtype and quantize:
        raise UserError("--dtype and --quantize both set the weights' type. Leave out --dtype.")
    if is_gguf(to):
        if target.exists():
            raise UserError(f"{to} exists. Export to a new file.")
        if quantize in FORMATS:
            raise UserError(f"--quantize {quantize} is for a folder. For a GGUF file, use q8_0, q4_0 or the like.")
        check_quantization(quantize)
        need_gguf()
    elif quantize and quantize not in FORMATS:
        raise UserError(
            f"A folder can be quantised as {' or '.join(FORMATS)}. Any other type is for a GGUF file: export to {to}.gguf."
        )
    elif target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{to} is not empty. Export to a new folder.")
    elif target.is_mount() or target == Path.cwd():  # the finished folder takes the place of the empty one
        raise UserError(f"{to} is a mount point or the current folder. Export to {to / 'model'}.")


def _default_format(result: Result, to: Path) -> str | None:
    """The format that training rounded the weights for, if the target can hold that."""
    trained_for = result.config.quantize_aware
    if trained_for and is_gguf(to) == (trained_for in FORMATS):
        target = "a folder" if trained_for in FORMATS else "a .gguf file"
        notice(
            f"This has the weights as training rounded them, but in full size. For {trained_for}, export to {target}."
        )
        return None
    return trained_for


def export(result: Result, to: Path, dtype: str | None, quantize: str | None) -> Path | None:
    """Call `check_target` first. For a GGUF file, this returns the path of its Modelfile."""
    if quantize and result.config.quantize_aware not in (None, quantize):
        notice(f"The model was trained for {result.config.quantize_aware}, so {quantize} rounds its weights again.")
    if not (dtype or quantize):
        quantize = _default_format(result, to)
    if not is_gguf(to):
        model, torch_dtype = result.model(), weight_dtype(dtype or result.config.dtype)
        if quantize and model.settings.get("quantization_config", {}).get("quant_method") == "compressed-tensors":
            notice(
                "This model is quantised already, so it is rounded a second time. It is better to export its original."
            )
        with whole_folder(to.expanduser().resolve()) as partial:
            write_model(partial, model, result.vocabulary(), torch_dtype, recipes=result.recipes, quantize=quantize)
        return None
    from memtune.export.gguf.writing import write_gguf

    quantization = quantize or {"fp32": "f32", "bf16": "bf16", None: None}[dtype]
    return write_gguf(to.expanduser(), result.model(), result.vocabulary(), quantization)


@contextlib.contextmanager
def with_weights_of(export: Path, result: Result) -> Iterator[Result]:
    """The result, with its data and its settings, but with the weights of one of its exports."""
    with contextlib.ExitStack() as stack:
        folder = export = export.expanduser()
        if is_gguf(export) and export.is_file():
            need_gguf()
            from memtune.export.gguf.reading import GgufTensors
            from memtune.export.gguf.writing import GgufExport

            model, vocabulary = result.model(), result.vocabulary()
            read, dtype = GgufTensors(export, GgufExport(model, vocabulary)), model.decoder.dtype
            folder = Path(stack.enter_context(scratch_beside(export)))
            write_model(folder, model, vocabulary, dtype, lambda name: read(name).to(dtype))
        elif not (folder / "config.json").is_file():
            raise UserError(
                f"There is no export at {export}. Name a folder or a .gguf file that `memtune export` wrote."
            )
        model_config = ModelConfig(str(folder), trust_remote_code=result.config.model.trust_remote_code)
        config = dataclasses.replace(result.config, model=model_config, lora=None, quantize_aware=None)
        yield dataclasses.replace(result, config=config, checkpoint=None)
