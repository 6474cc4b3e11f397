# Gemma 3 27B, QLoRA. Needs one 24 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: google/gemma-3-27b-it
