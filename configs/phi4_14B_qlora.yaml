# Phi-4 14B, QLoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: microsoft/phi-4
