# Gemma 4 26B-A4B, QLoRA. Needs one 24 GB card, 8 GB host memory.
extends: qwen3_30B_A3B_qlora
model:
  source: google/gemma-4-26B-A4B-it
