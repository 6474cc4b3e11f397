# Llama 3.2 3B, QLoRA.
extends: llama3_2_3B_lora
lora:
  quantize_base: true
