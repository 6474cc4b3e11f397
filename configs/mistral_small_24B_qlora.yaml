# Mistral Small 3.1, QLoRA. Needs one 24 GB card, 8 GB host memory.
extends: llama3_8B_qlora
model:
  source: mistralai/Mistral-Small-3.1-24B-Instruct-2503
