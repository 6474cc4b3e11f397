"""GGUF files for llama.cpp and Ollama. They need the `gguf` package, which is an extra."""

from importlib.util import find_spec

from memtune.errors import UserError

QUANTIZATIONS = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_k_m")


class CannotWrite(UserError):
    """The model has no faithful GGUF form: llama.cpp would refuse the file, or compute something else."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"memtune cannot write this model as GGUF: {reason}. Export it to a folder (--to merged), and try llama.cpp's "
            "own converter on that: python convert_hf_to_gguf.py merged"
        )


def need_gguf() -> None:
    if not find_spec("gguf"):
        raise UserError("Writing GGUF needs the gguf package. Run: pip install gguf")


def check_quantization(name: str | None) -> None:
    if name not in (None, *QUANTIZATIONS):
        raise UserError(f"quantize is '{name}'. Use one of: {', '.join(QUANTIZATIONS)}.")
