# Gemma 3 4B, LoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: google/gemma-3-4b-it
