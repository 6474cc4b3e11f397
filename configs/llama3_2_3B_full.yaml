# Llama 3.2 3B, in full.
extends: llama3_8B_full
model:
  source: meta-llama/Llama-3.2-3B-Instruct
optimizer:
  lr: 2e-5
enable_activation_checkpointing: null
