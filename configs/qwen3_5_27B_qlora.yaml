# Qwen3.5 27B, QLoRA. Needs one 24 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: Qwen/Qwen3.5-27B
