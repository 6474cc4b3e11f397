"""Record a small run of each method, with copies of their recipes, which every later release must open.

From an empty folder named after the commit, with that commit's checkout first on the path:

    PYTHONPATH=CHECKOUT python ../record_methods.py

What it writes is never edited afterwards. `test_release.py` holds the present code to it.
"""

import shutil
import tempfile
from pathlib import Path

from memtune.cli import main
from tests.release.record import BASE, SHAPE, record_run
from tests.support import methods, tiny

LORA = "lora={rank: 4, alpha: 12}"
PAIRS = "dataset.source=pairs.jsonl"
GRPO = ["grpo.generations=3", "grpo.max_new_tokens=6", "grpo.rewards=[rewards.py:vowels]", "grpo.beta=0.1"]
# Each run's recipe, and its own settings.
RUNS = {
    "dpo": ("dpo", [PAIRS, "preference.loss=dpo"]),
    "kto": ("dpo", ["dataset.source=marked.jsonl", "preference.loss=kto", LORA]),
    "distillation": ("knowledge_distillation", ["distillation.teacher=models/teacher", LORA]),
    "classifier": ("classification", ["dataset.source=labels.jsonl", "classification.task=single_label", LORA]),
    "reward": ("classification", [PAIRS, "classification.task=reward", LORA]),
    "grpo": ("grpo", ["dataset.source=prompts.jsonl", *GRPO, LORA]),
}


def record():
    for recipe in {recipe for recipe, _ in RUNS.values()}:
        main(["cp", f"{recipe}_single_device", f"{recipe}.py"])
    Path("base.yaml").write_text(BASE)
    tiny.make_data(Path("chat.jsonl"))
    tiny.make_model(Path("models/llama"), **SHAPE)
    tiny.make_model(Path("models/teacher"), **SHAPE | {"intermediate_size": 64})
    with tempfile.TemporaryDirectory() as scratch:
        methods.make_assets(Path(scratch))
        for name in ("pairs.jsonl", "marked.jsonl", "labels.jsonl", "prompts.jsonl", "rewards.py"):
            shutil.copy(Path(scratch, name), name)
        for name, (recipe, settings) in RUNS.items():
            unpacked = [*settings, "dataset.packed=false", "batch_size=3"]
            record_run(name, f"{recipe}.py", 1, "llama", unpacked, Path(scratch))


if __name__ == "__main__":
    record()
