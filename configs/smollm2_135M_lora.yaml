# SmolLM2 135M, LoRA.
extends: smollm2_135M_full
lora: {rank: 8, alpha: 16}
optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-3
