# Gemma 3 1B, LoRA. Needs one 4 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: google/gemma-3-1b-it
