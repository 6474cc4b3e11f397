# Llama 3.1 8B, LoRA.
extends: llama3_8B_full
lora: {rank: 8, alpha: 16}
optimizer:
  _component_: torch.optim.AdamW
  lr: 3e-4
