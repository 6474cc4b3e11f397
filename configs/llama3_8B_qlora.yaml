# Llama 3.1 8B, QLoRA.
extends: llama3_8B_lora
lora:
  quantize_base: true
enable_activation_offloading: true
