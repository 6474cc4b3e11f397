# Gemma 3 12B, QLoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: google/gemma-3-12b-it
