# Llama 3.2 1B, QLoRA. Needs one 8 GB card, 8 GB host memory.
extends: llama3_2_1B_lora
lora:
  quantize_base: true
