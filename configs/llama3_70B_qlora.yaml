# Llama 3.3 70B, QLoRA.
extends: llama3_70B_lora
lora:
  quantize_base: true
