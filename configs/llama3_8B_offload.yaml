# Llama 3.1 8B, in full, streamed from the host.
extends: llama3_8B_lowmem
offload_weights: host
enable_activation_offloading: true
