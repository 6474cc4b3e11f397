# Llama 3.3 70B, LoRA.
extends: llama3_70B_full
lora: {rank: 8, alpha: 16}
optimizer:
  _component_: torch.optim.AdamW
  lr: 3e-4
