# Gemma 4 E4B, LoRA. Needs one 24 GB card, 16 GB host memory.
extends: llama3_8B_lora
model:
  source: google/gemma-4-E4B-it
