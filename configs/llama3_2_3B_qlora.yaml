# Llama 3.2 3B, QLoRA. Needs one 16 GB card, 8 GB host memory.
extends: llama3_2_3B_lora
lora:
  quantize_base: true
