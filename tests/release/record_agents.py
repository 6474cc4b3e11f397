"""Record small runs of an agent, of on-policy distillation and of quantisation-aware training, as `record_methods.py` does.

From an empty folder named after the commit, with that commit's checkout first on the path:

    PYTHONPATH=CHECKOUT python ../record_agents.py
"""

import tempfile
from pathlib import Path

from memtune.cli import main
from tests.release.record import BASE, SHAPE, record_run
from tests.release.record_methods import GRPO, LORA
from tests.support import agents, methods, tiny

PROMPTS = ["dataset.source=prompts.jsonl", "dataset.packed=false", "batch_size=3"]
TOOLS = ["grpo.tools=[task.py:add]", "grpo.mask_cut_off=false", "dataset.max_seq_len=900"]
ON_POLICY = ["distillation.teacher=models/teacher", "distillation.on_policy=true", "distillation.max_new_tokens=6"]
# Each run's recipe, and its own settings.
RUNS = {
    "agent": ("grpo", [*PROMPTS, *GRPO, *TOOLS, LORA]),
    "on_policy": ("knowledge_distillation", [*PROMPTS, *ON_POLICY, LORA]),
    "int4": ("lora_finetune", ["quantize_aware=int4", LORA]),
    "q4_0": ("full_finetune", ["quantize_aware=q4_0", "optimizer=memtune.optim.AdamW8bit"]),
}


def record():
    for recipe, _ in RUNS.values():
        main(["cp", f"{recipe}_single_device", f"{recipe}.py"])
    Path("base.yaml").write_text(BASE)
    Path("task.py").write_text(agents.CODE)
    Path("rewards.py").write_text(methods.REWARDS)
    tiny.make_data(Path("chat.jsonl"))
    tiny.write_rows(Path("prompts.jsonl"), [{"prompt": word} for word in tiny.WORDS[:12]])
    settings = SHAPE | {"template": agents.TEMPLATES["keeps"], "max_position_embeddings": 1024}
    tiny.make_model(Path("models/llama"), **settings | {"hidden_size": 64})  # the least that int4 rounds
    tiny.make_model(Path("models/teacher"), **settings)
    with tempfile.TemporaryDirectory() as scratch:
        for name, (recipe, own) in RUNS.items():
            record_run(name, f"{recipe}.py", 1, "llama", own, Path(scratch))


if __name__ == "__main__":
    record()
