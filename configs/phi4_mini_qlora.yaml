# Phi-4-mini, QLoRA. Needs one 6 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: microsoft/Phi-4-mini-instruct
