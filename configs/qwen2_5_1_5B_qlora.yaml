# Qwen2.5 1.5B, QLoRA. Needs one 4 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: Qwen/Qwen2.5-1.5B-Instruct
