# Phi-3 mini, LoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: microsoft/Phi-3-mini-4k-instruct
