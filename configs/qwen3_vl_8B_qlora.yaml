# Qwen3-VL 8B, QLoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_2_vision_11B_qlora
model:
  source: Qwen/Qwen3-VL-8B-Instruct
  vision: true
  image_processor: {max_pixels: 802816}
