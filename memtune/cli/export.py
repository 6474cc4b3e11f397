"""Write a Hugging Face folder or a GGUF file from a run, a checkpoint or an adapter, with any adapter merged in."""

import argparse
import contextlib
import shlex
from pathlib import Path

from memtune.cli.launch import add_result_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    add_result_arguments(parser)
    parser.add_argument(
        "--to", required=True, type=Path, metavar="PATH", help="a new or empty folder, or a new .gguf file"
    )
    parser.add_argument("--dtype", choices=("bf16", "fp32"), help="default: the type it was trained in")
    parser.add_argument(
        "--quantize",
        type=str.lower,
        metavar="TYPE",
        help="fp8 or int4 for a folder; one of llama.cpp's, such as q8_0 or q4_k_m, for a GGUF file; default: that of quantize_aware",
    )


def run(arguments: argparse.Namespace) -> None:
    from memtune.inference.exporting import check_target, export
    from memtune.inference.opening import open_result

    check_target(arguments.to, arguments.dtype, arguments.quantize)
    with contextlib.closing(open_result(arguments.source, arguments.trust_remote_code, arguments.base)) as result:
        modelfile = export(result, arguments.to, arguments.dtype, arguments.quantize)
    print(f"Model: {arguments.to}")
    if modelfile:
        print(f"For Ollama: ollama create NAME -f {shlex.quote(str(modelfile))}")
