# Llama 3.2 1B, QLoRA.
extends: llama3_2_1B_lora
lora:
  quantize_base: true
