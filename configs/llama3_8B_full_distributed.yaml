# Llama 3.1 8B, in full, sharded.
extends: llama3_8B_full
optimizer_in_bwd: true
