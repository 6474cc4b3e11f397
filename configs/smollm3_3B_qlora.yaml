# SmolLM3 3B, QLoRA. Needs one 4 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: HuggingFaceTB/SmolLM3-3B
