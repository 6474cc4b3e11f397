# Granite 4.0 350M, LoRA. Needs one 4 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: ibm-granite/granite-4.0-350m
