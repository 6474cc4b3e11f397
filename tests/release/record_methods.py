"""Record a small run of each method, with copies of their recipes, which every later release must open.

From an empty folder named after the commit, with that commit's checkout first on the path:

    PYTHONPATH=CHECKOUT python ../record_methods.py

What it writes is never edited afterwards. `test_release.py` holds the present code to it.
"""

import json
import shutil
import tempfile
from pathlib import Path

from memtune.cli import main
from memtune.metrics.log import read_metrics
from memtune.runtime import checksums
from tests.release.record import make_paths_relative, BASE, LAST_STEP, SAVED_STEP, SHAPE, result_of, summary, train, write_json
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


def record_run(name, scratch):
    recipe, settings = RUNS[name]
    job = ["--config", "base.yaml", "model.source=models/llama", "save_every_n_steps=2", *settings]
    job += ["dataset.packed=false", "batch_size=3"]
    run, unbroken, expected = Path("runs", name), scratch / name, Path("expected", name)
    train(f"{recipe}.py", 1, *job, f"max_steps={SAVED_STEP}", f"output_dir={run}")
    train(f"{recipe}.py", 1, *job, f"max_steps={LAST_STEP}", f"output_dir={unbroken}")
    main(["export", str(run), "--to", str(scratch / f"{name}-export")])
    expected.mkdir(parents=True)
    shutil.copy(result_of(unbroken), expected / "last_step.safetensors")
    write_json(expected / "losses.json", [line["loss"] for line in read_metrics(unbroken)])
    write_json(expected / "export.json", summary(scratch / f"{name}-export/model.safetensors"))
    make_paths_relative(run)
    checkpoint = run / f"checkpoints/step-{SAVED_STEP}"  # its config has just changed, so it needs new checksums
    checked = json.loads((checkpoint / checksums.FILE).read_text())
    checksums.write_checksums(checkpoint, [checkpoint / file for file, _ in checked])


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
        for name in RUNS:
            record_run(name, Path(scratch))


if __name__ == "__main__":
    record()
