# GLM-4.7-Flash, QLoRA with adapters on the experts. Needs one 24 GB card, 8 GB host memory.
extends: qwen3_30B_A3B_qlora
model:
  source: zai-org/GLM-4.7-Flash
