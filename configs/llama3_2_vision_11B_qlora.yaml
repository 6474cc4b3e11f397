# Llama 3.2 Vision 11B, QLoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_2_vision_11B_lora
lora:
  quantize_base: true
