# Llama 3.3 70B, QLoRA. Needs 2 x 32 GB cards, 16 GB host memory.
extends: llama3_70B_lora
lora:
  quantize_base: true
