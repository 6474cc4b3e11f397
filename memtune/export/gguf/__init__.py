"""GGUF files for llama.cpp and Ollama. They need the `gguf` package, which is an extra."""

from importlib.util import find_spec

from memtune.errors import UserError, suggestion
from memtune.export.gguf import quantizer

OWN_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")  # memtune writes these, and llama-quantize any other


class CannotWrite(UserError):
    """The model has no faithful GGUF form: llama.cpp would refuse the file, or compute something else."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"memtune cannot write this model as GGUF: {reason}. {advice}".rstrip())
        self.reason = reason


def need_gguf() -> None:
    if not find_spec("gguf"):
        raise UserError("Writing GGUF needs the gguf package. Run: pip install gguf")


def check_quantization(name: str | None) -> None:
    """Refuse a type that neither memtune nor the installed llama-quantize can write."""
    if name is None or name in OWN_TYPES:
        return
    if not (program := quantizer.find()):
        raise UserError(
            f"--quantize {name} is none of {', '.join(OWN_TYPES)}. Any other type needs llama.cpp's llama-quantize on the "
            "PATH. Install llama.cpp (`brew install llama.cpp`, or `conda install -c conda-forge llama.cpp`)."
        )
    known = [*OWN_TYPES, *sorted(quantizer.known_types(program).difference(OWN_TYPES))]
    if name not in known:
        usable = [one for one in known if one not in quantizer.NEED_IMPORTANCE]
        raise UserError(f"quantize is '{name}'.{suggestion(name, usable)} Use one of: {', '.join(usable)}.")
    if name in quantizer.NEED_IMPORTANCE:
        raise quantizer.NeedsImportance(name)
