"""TRL's trainers for DPO and GRPO. Pairs are given as the tokens that memtune trains on."""

import runpy
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.jobs.recorder import FOLDER, JOB, Recorder
from benchmarks.jobs.rewards import brevity

DTYPE = torch.float32 if JOB["dtype"] == "fp32" else torch.bfloat16
ON_GPU = torch.cuda.is_available()


class TokenizedDPOTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset


def _trainer() -> Any:
    step_size = len(JOB["steps"][0]) * JOB.get("generations", 1)
    common = {
        "output_dir": str(FOLDER),
        "max_steps": len(JOB["steps"]),
        "per_device_train_batch_size": JOB["micro_batch"],
        "gradient_accumulation_steps": step_size // JOB["micro_batch"],
        "optim": "adamw_torch_fused",
        "learning_rate": JOB["lr"],
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "bf16": ON_GPU and JOB["dtype"] == "bf16",
        "use_cpu": not ON_GPU,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(JOB["model"], dtype=DTYPE),
        "processing_class": AutoTokenizer.from_pretrained(JOB["model"]),
        "train_dataset": Dataset.from_list([row for step in JOB["steps"] for row in step]),
        "peft_config": LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if JOB["mode"] == "lora" else None,
    }
    if JOB["method"] == "agent":
        demo = runpy.run_path(
            str(Path(__file__).parents[2] / "memtune/agents/demo.py")
        )  # memtune is not installed here
        parts["tools"], common["max_tool_calling_iterations"] = [demo["stock"]], 1
    if JOB["method"] != "dpo":
        settings = GRPOConfig(
            **common,
            shuffle_dataset=False,
            num_generations=JOB["generations"],
            max_completion_length=JOB["max_new_tokens"],
        )

        def reward(completions: list[Any], **_: Any) -> list[float]:
            return [brevity(turns[-1].get("content") or "", {}) for turns in completions]

        return GRPOTrainer(reward_funcs=reward, args=settings, **parts)
    common |= {"train_sampling_strategy": "sequential", "max_length": None}
    if JOB["mode"] == "full":  # it would load the reference in fp32
        parts["ref_model"] = AutoModelForCausalLM.from_pretrained(JOB["model"], dtype=DTYPE)
    return TokenizedDPOTrainer(args=DPOConfig(**common), **parts)


def main() -> None:
    trainer, recorder = _trainer(), Recorder()

    class Callback(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            recorder.end_step()

    trainer.add_callback(Callback())
    trainer.train()  # the recorder ends the process


if __name__ == "__main__":
    main()
