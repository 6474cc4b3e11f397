# SmolVLM 256M, LoRA. Needs one 4 GB card, 8 GB host memory.
extends: llama3_2_vision_11B_lora
model:
  source: HuggingFaceTB/SmolVLM-256M-Instruct
  vision: true
