# Mistral 7B v0.3, LoRA. Needs one 24 GB card, 8 GB host memory.
extends: llama3_8B_lora
model:
  source: mistralai/Mistral-7B-Instruct-v0.3
