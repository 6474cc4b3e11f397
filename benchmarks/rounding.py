"""How much of the held-out loss that a 4-bit export costs is won back by quantisation-aware training, on SmolLM2-135M.

The runs take the same steps on the same documents, at the default rate. `int4` is scored in stock `transformers`, and `q4_0` by
llama.cpp's `llama-perplexity`, which must be on the PATH. The plain run is rounded in the same layers as the others.

aware   The run trains through the rounding from the start.
taught  A second run starts from the plain run's result, and trains through the rounding with that result as its teacher.
"""

import memtune  # isort: skip (it sets the allocator up before torch loads)

import argparse
import contextlib
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import hardware, print_table
from memtune.inference.exporting import export
from memtune.inference.opening import open_result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT = 60


@torch.no_grad()
def _loss_in_transformers(folder: Path, texts: list[str]) -> float:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    examples = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in examples)
    return total / sum(ids.shape[1] - 1 for ids in examples)


def _loss_in_llama_cpp(file: Path, texts: list[str]) -> float:
    (held_out := file.with_suffix(".txt")).write_text("\n\n".join(texts), "utf-8")
    done = subprocess.run(
        ["llama-perplexity", "-m", file, "-f", held_out, "-c", "256"], capture_output=True, check=True
    )
    (perplexity,) = re.findall(rb"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    return math.log(float(perplexity))


def _loss(run: Path, name: str, is_rounded: bool, texts: list[str]) -> float:
    target = run / f"{name}-{is_rounded}{'.gguf' if name == 'q4_0' else ''}"
    with contextlib.closing(open_result(str(run))) as result:
        result.config.quantize_aware = name if is_rounded else None
        export(result, target, None, None)
    return (_loss_in_llama_cpp if name == "q4_0" else _loss_in_transformers)(target, texts)


def _as_own_teacher(plain: Path) -> dict[str, Any]:
    with contextlib.closing(open_result(str(plain))) as result:
        export(result, teacher := plain / "merged", None, None)
    return {"model": {"source": str(teacher)}, "distillation": {"teacher": str(teacher), "ratio": 1}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="Alpaca's rows, as a JSON list")
    parser.add_argument("--modes", nargs="+", choices=("full", "lora"), default=["full", "lora"])
    parser.add_argument("--formats", nargs="+", choices=("int4", "q4_0"), default=["int4", "q4_0"])
    parser.add_argument("--ways", nargs="+", choices=("aware", "taught"), default=["aware", "taught"])
    parser.add_argument("--steps", type=int, default=140)
    arguments, table = parser.parse_args(), []
    texts = [
        "\n".join(filter(None, map(row.get, ("instruction", "input", "output"))))
        for row in json.loads(arguments.data.read_text())
    ]
    rows, held_out = [{"text": text} for text in texts[:-_HELD_OUT]], texts[-_HELD_OUT:]
    for mode in arguments.modes:
        with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as folder:
            job = {"model": {"source": MODEL}, "lora": {} if mode == "lora" else None, "max_steps": arguments.steps}
            job |= {"dataset": {"max_seq_len": 512}, "batch_size": 2, "save_every_minutes": None}
            plain = memtune.train(job | {"output_dir": f"{folder}/plain"}, rows=rows)
            jobs = {"aware": job, "taught": job | _as_own_teacher(plain)}
            for name in arguments.formats:
                exact, rounded = (_loss(plain, name, is_rounded, held_out) for is_rounded in (False, True))
                for way in arguments.ways:
                    own = {"output_dir": f"{folder}/{name}-{way}", "quantize_aware": name}
                    loss = _loss(memtune.train(jobs[way] | own, rows=rows), name, True, held_out)
                    losses = [f"{one:.4f}" for one in (exact, rounded, loss)]
                    table.append([f"{name}, {mode}, {way}", *losses, f"{(rounded - loss) / (rounded - exact):.0%}"])
                    print(*table[-1], flush=True)
    print(hardware())
    print_table(["job", "in bf16", "rounded afterwards", "trained through the rounding", "won back"], table)


if __name__ == "__main__":
    main()
