# Phi-4 14B, LoRA. Needs one 40 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: microsoft/phi-4
