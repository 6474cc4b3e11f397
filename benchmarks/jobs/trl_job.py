"""TRL's `SFTTrainer` with peft, or with Unsloth's model."""

import os
from typing import Any

import torch

from benchmarks.jobs.recorder import FOLDER, JOB, Recorder
from tests import null_gpu

DTYPE = torch.float32 if JOB["dtype"] == "fp32" else torch.bfloat16
ON_GPU = torch.cuda.is_available()
EIGHT_BIT_ADAMW = "paged_adamw_8bit" if ON_GPU else "adamw_8bit"


def _unsloth_model() -> tuple[Any, None]:
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(FOLDER / "generated")  # or it writes code into the working folder
    if null_gpu.is_loaded():  # pinned memory is never touched there, so Unsloth need not keep within the host's
        os.environ["UNSLOTH_GC_PINNED_MAX_GB"] = "1024"
    from unsloth import FastLanguageModel

    checkpointing = "unsloth" if JOB["checkpointing"] else False
    model, _ = FastLanguageModel.from_pretrained(
        JOB["model"],
        max_seq_length=JOB["longest"],
        dtype=DTYPE,
        load_in_4bit=JOB["mode"] == "qlora",
        full_finetuning=JOB["mode"] == "full",
        use_gradient_checkpointing=checkpointing,
        unsloth_tiled_mlp=JOB.get("tiled_mlp", False),
    )
    if JOB["mode"] != "full":
        model = FastLanguageModel.get_peft_model(model, r=8, lora_alpha=16, use_gradient_checkpointing=checkpointing)
    return model, None


def _stock_model() -> tuple[Any, Any]:
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options: dict[str, Any] = {"dtype": DTYPE, "device_map": "cuda" if ON_GPU else "cpu"}
    if null_gpu.is_loaded():  # on a GPU, transformers would download kernels from the hub, and this runs offline
        options["use_kernels"] = False
    if JOB["mode"] == "qlora":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=DTYPE
        )
    adapters = None if JOB["mode"] == "full" else LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = AutoModelForCausalLM.from_pretrained(JOB["model"], **options)
    if adapters and model.config.model_type == "qwen3_moe":  # there, `all-linear` would take the router too
        attention, experts = ["q_proj", "k_proj", "v_proj", "o_proj"], ["experts.gate_up_proj", "experts.down_proj"]
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules=attention, target_parameters=experts)
    return model, adapters


def main() -> None:
    model, adapters = _unsloth_model() if JOB["trainer"] == "Unsloth" else _stock_model()
    # Unsloth must be imported before these.
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    recorder, examples = Recorder(), len(JOB["steps"][0])

    class Callback(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            recorder.end_step()

    micro_batch = 1 if JOB["batching"] == "one by one" else examples
    settings = SFTConfig(
        str(FOLDER),
        max_steps=len(JOB["steps"]),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=examples // micro_batch,
        train_sampling_strategy="sequential",
        optim=EIGHT_BIT_ADAMW if JOB["8-bit"] else "adamw_torch_fused",
        learning_rate=JOB["lr"],
        max_grad_norm=0.0,
        bf16=ON_GPU and JOB["dtype"] == "bf16",
        use_cpu=not ON_GPU,
        gradient_checkpointing=JOB["checkpointing"],
        activation_offloading=ON_GPU and JOB["checkpointing"] and JOB["trainer"] == "TRL",
        torch_compile=JOB["compiled"],
        padding_free=JOB["batching"] == "packed",
        max_length=None,
        save_strategy="no",
        report_to=[],
    )
    rows = Dataset.from_list([example for step in JOB["steps"] for example in step])
    SFTTrainer(model, settings, train_dataset=rows, peft_config=adapters, callbacks=[Callback()]).train()


if __name__ == "__main__":
    main()
