# SmolLM3 3B, LoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: HuggingFaceTB/SmolLM3-3B
