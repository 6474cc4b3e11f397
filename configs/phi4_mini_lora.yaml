# Phi-4-mini, LoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: microsoft/Phi-4-mini-instruct
