"""TRL's `SFTTrainer` on a job that `benchmarks.peers` describes. It writes metrics.jsonl as memtune does."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer


class _Recorder(TrainerCallback):
    def __init__(self, path: Path, tokens: list[int]) -> None:
        self.file, self.tokens, self.started = path.open("w", buffering=1), tokens, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        tokens = self.tokens[state.global_step - 1]
        line = {
            "tokens": tokens,
            "tokens_per_second": tokens / (time.perf_counter() - self.started),
            "peak_memory_bytes": peak,
        }
        self.file.write(json.dumps(line) + "\n")


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    dtype, on_gpu = getattr(torch, job["dtype"]), torch.cuda.is_available()
    options: dict[str, Any] = {"dtype": dtype, "device_map": "cuda" if on_gpu else "cpu"}
    if job["mode"] == "qlora":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    settings = SFTConfig(
        str(folder),
        max_steps=len(job["steps"]),
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=len(job["steps"][0]) // job["micro_batch"],
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=job["lr"],
        max_grad_norm=0.0,
        bf16=on_gpu and dtype == torch.bfloat16,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        padding_free=job["padding_free"],
        max_length=None,
        save_strategy="no",
        report_to=[],
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(job["model"], **options),
        settings,
        train_dataset=Dataset.from_list([example for step in job["steps"] for example in step]),
        peft_config=None if job["mode"] == "full" else LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[
            _Recorder(folder / "metrics.jsonl", [sum(len(e["input_ids"]) for e in step) for step in job["steps"]])
        ],
    )
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
