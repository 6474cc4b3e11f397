# SmolLM2 135M, QLoRA. Needs one 4 GB card, 8 GB host memory.
extends: smollm2_135M_lora
lora:
  quantize_base: true
