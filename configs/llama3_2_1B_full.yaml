# Llama 3.2 1B, in full.
extends: llama3_8B_full
model:
  source: meta-llama/Llama-3.2-1B-Instruct
optimizer:
  lr: 2e-5
enable_activation_checkpointing: null
