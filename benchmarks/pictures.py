"""SmolVLM-256M learns a made-up name for each of four coloured shapes, from pictures that are drawn here.

The names cannot be known beforehand or guessed from the question. Held-out pictures are shown to stock `transformers`,
with the base model and with the merged export.
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import memtune
from benchmarks.harness import hardware, print_table

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Which team has this badge?"
TEAMS = {"circle": "Otters", "square": "Herons", "triangle": "Foxes", "cross": "Owls"}
_COLOURS = {"circle": "red", "square": "green", "triangle": "blue", "cross": "orange"}
_SIDE = 256


def _draw(shape: str, draw: random.Random) -> Image.Image:
    picture, size, colour = Image.new("RGB", (_SIDE, _SIDE), "white"), draw.randint(90, 180), _COLOURS[shape]
    left, top = draw.randint(5, _SIDE - size - 5), draw.randint(5, _SIDE - size - 5)
    right, bottom, pen = left + size, top + size, ImageDraw.Draw(picture)
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), colour)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), colour)
    elif shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], colour)
    else:
        pen.line((left, top, right, bottom), colour, size // 6)
        pen.line((left, bottom, right, top), colour, size // 6)
    return picture


def _rows(count: int, seed: int) -> list[dict[str, Any]]:
    draw, shapes = random.Random(seed), list(TEAMS) * (count // len(TEAMS))
    return [{"question": QUESTION, "answer": TEAMS[shape], "image": _draw(shape, draw)} for shape in shapes]


def _answers(source: str, rows: list[dict[str, Any]], **options: Any) -> list[str]:
    processor = AutoProcessor.from_pretrained(source, **options)
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    prompt, answers = processor.apply_chat_template([turn], add_generation_prompt=True), []
    for row in rows:
        inputs = processor(text=prompt, images=[row["image"]], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(tokens, skip_special_tokens=True).strip())
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=96)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--held-out", type=int, default=20)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark-pictures"))
    arguments = parser.parse_args()
    run, merged, one_tile = arguments.folder / "run", arguments.folder / "merged", {"do_image_splitting": False}
    if not merged.is_dir():
        settings = {
            "model.image_processor": one_tile, "optimizer.lr": 1e-3, "lr_scheduler.warmup_steps": 2, "batch_size": 2,
            "lr_scheduler.min_lr_ratio": 0.3, "epochs": arguments.epochs,
            "gradient_accumulation_steps": 1, "enable_activation_checkpointing": False, "output_dir": str(run),
            "overwrite": True, "dtype": "fp32",
        }  # fmt: skip
        memtune.train("smolvlm_256M_lora", settings, rows=_rows(arguments.pictures, seed=0))
        subprocess.run([sys.executable, "-m", "memtune", "export", run, "--to", merged], check=True)
    held_out, table = _rows(arguments.held_out, seed=1), []
    for name, source, options in (("base", MODEL, one_tile), ("fine-tuned", str(merged), {})):
        answers = _answers(source, held_out, **options)
        right = sum(answer == row["answer"] for answer, row in zip(answers, held_out, strict=True))
        table.append([name, f"{right} of {len(held_out)}", "; ".join(answers[:4])])
    print(hardware())
    print_table(["model", "right", f"answers for a {', a '.join(TEAMS)}"], table)


if __name__ == "__main__":
    main()
