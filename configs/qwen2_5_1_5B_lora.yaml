# Qwen2.5 1.5B, LoRA. Needs one 6 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: Qwen/Qwen2.5-1.5B-Instruct
