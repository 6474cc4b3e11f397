"""Asking the installed llama.cpp whether it knows an architecture.

No program of its lists them. Given a file with nothing but the name, each one fails, and says so if the name is unknown.
"""

import shutil
import subprocess
from pathlib import Path

import gguf

from memtune.errors import UserError, first_line, notice

# llama-server and llama-cli cannot be asked: they may exit before their log is written.
_QUESTIONS = {
    "llama-quantize": ["probe.gguf", "probe-q8_0.gguf", "q8_0"],
    "llama-tokenize": ["-m", "probe.gguf", "-p", "a"],
}
_PATIENCE = 60  # seconds


def _question() -> list[str] | None:
    """The command to run. Its program comes from the build of the server on the PATH, if there is one."""
    servers = [Path(path).resolve() for name in ("llama-server", "llama-cli") if (path := shutil.which(name))]
    for folder in [*(server.parent for server in servers), None]:
        for name, arguments in _QUESTIONS.items():
            if program := shutil.which(name, path=folder):
                return [str(Path(program).absolute()), *arguments]
    return None


def _write_name_alone(path: Path, architecture: str) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def check_architecture(architecture: str, scratch: Path) -> None:
    """Refuse an architecture that the llama.cpp on the PATH lacks. With no llama.cpp there, nothing is refused."""
    if not (command := _question()):
        return
    program = command[0]
    _write_name_alone(scratch / "probe.gguf", architecture)
    try:
        done = subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired) as error:
        notice(f"Could not ask {program} whether it runs this model: {first_line(error)}.")
        return
    if b"unknown model architecture" in done.stdout + done.stderr:
        raise UserError(
            f"The installed llama.cpp ({program}) cannot run this model: it does not know the architecture "
            f"{architecture}. Upgrade llama.cpp, or take it off the PATH to write the file for another machine."
        )
