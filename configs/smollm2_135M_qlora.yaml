# SmolLM2 135M, QLoRA.
extends: smollm2_135M_lora
lora:
  quantize_base: true
