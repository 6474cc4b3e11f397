# Qwen3.5 35B-A3B, QLoRA. Needs one 24 GB card, 8 GB host memory.
extends: qwen3_30B_A3B_qlora
model:
  source: Qwen/Qwen3.5-35B-A3B
