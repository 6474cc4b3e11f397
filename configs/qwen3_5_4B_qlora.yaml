# Qwen3.5 4B, QLoRA. Needs one 6 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: Qwen/Qwen3.5-4B
