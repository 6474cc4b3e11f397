# gpt-oss-120b, QLoRA. Needs one 80 GB card, 16 GB host memory.
extends: qwen3_30B_A3B_qlora
model:
  source: openai/gpt-oss-120b
