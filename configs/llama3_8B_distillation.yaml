# Llama 3.1 8B, QLoRA, taught by 70B in NF4. Needs one 24 GB card, 48 GB host memory.
extends: llama3_8B_qlora
distillation:
  teacher: meta-llama/Llama-3.3-70B-Instruct
  quantize_teacher: true
  offload_teacher: host
