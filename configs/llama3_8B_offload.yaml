# Llama 3.1 8B, in full, streamed from the host. Needs one 6 GB card, 48 GB host memory.
extends: llama3_8B_lowmem
offload_weights: host
enable_activation_offloading: true
