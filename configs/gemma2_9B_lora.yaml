# Gemma 2 9B, LoRA. Needs one 24 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: google/gemma-2-9b-it
