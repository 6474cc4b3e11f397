# Mistral 7B v0.3, QLoRA. Needs one 8 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: mistralai/Mistral-7B-Instruct-v0.3
