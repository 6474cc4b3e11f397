# Qwen3.5 9B, LoRA. Needs one 24 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: Qwen/Qwen3.5-9B
