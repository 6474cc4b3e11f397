"""llama.cpp's llama-quantize, which writes the types that memtune does not."""

import re
import shutil
import subprocess
from pathlib import Path

from memtune.errors import RunFailed, UserError

# Its help does not say which these are.
NEED_IMPORTANCE = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")
_LISTED_TYPE = re.compile(r"^\s*\d+\s+or\s+(\w+)\s*:", re.MULTILINE)


class NeedsImportance(UserError):
    def __init__(self, quantization: str) -> None:
        super().__init__(
            f"--quantize {quantization} needs an importance matrix, which llama.cpp measures on sample text. Choose a type "
            "that needs none, such as q2_k or iq3_s. Or export to whole.gguf with --quantize bf16, and then run:\n"
            "  llama-imatrix -m whole.gguf -f sample.txt -o imatrix.gguf\n"
            f"  llama-quantize --imatrix imatrix.gguf whole.gguf small.gguf {quantization}"
        )


def find() -> str | None:
    return shutil.which("llama-quantize")


def _run(program: str, *arguments: str | Path) -> tuple[int, str]:
    """Returns the exit status, and all that it printed."""
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UserError(f"Cannot run {program}: {error.strerror}. Install llama.cpp again.") from error
    return done.returncode, done.stdout + done.stderr


def _last_lines(said: str) -> str:
    return "\n".join(said.strip().splitlines()[-3:])


def known_types(program: str) -> set[str]:
    _, said = _run(program, "--help")
    if not (names := _LISTED_TYPE.findall(said)):
        raise UserError(f"{program} --help lists no types. Install llama.cpp again. It said:\n{_last_lines(said)}")
    return {name.lower() for name in names}


def quantize(source: Path, target: Path, quantization: str) -> None:
    status, said = _run(find() or "llama-quantize", source, target, quantization)
    if status and "importance matrix" in said:
        raise NeedsImportance(quantization)
    if status:
        raise RunFailed(
            f"llama-quantize failed. Upgrade llama.cpp, or use --quantize q4_0. It said:\n{_last_lines(said)}"
        )
