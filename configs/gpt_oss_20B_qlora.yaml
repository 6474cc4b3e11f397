# gpt-oss-20b, QLoRA. Needs one 16 GB card, 8 GB host memory.
extends: qwen3_30B_A3B_qlora
model:
  source: openai/gpt-oss-20b
