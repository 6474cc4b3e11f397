# Gemma 4 E4B, QLoRA. Needs one 12 GB card, 16 GB host memory.
extends: llama3_8B_qlora
model:
  source: google/gemma-4-E4B-it
