# Llama 3.3 70B, in full, sharded. Needs 8 x 80 GB cards, 48 GB host memory.
extends: llama3_8B_full_distributed
model:
  source: meta-llama/Llama-3.3-70B-Instruct
optimizer:
  _component_: memtune.optim.AdamW8bit
