# Llama 3.1 8B, DPO in full, streamed. Needs one 8 GB card, 64 GB host memory.
extends: llama3_8B_dpo
offload_weights: host
enable_activation_offloading: true
