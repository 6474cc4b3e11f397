# SmolLM2 135M, a classifier with LoRA. Needs one 4 GB card, 8 GB host memory.
extends: smollm2_135M_lora
classification: {task: single_label}
dataset: {source: demo_tickets, packed: false, max_seq_len: 128}
lora: {rank: 16, alpha: 32}
optimizer: {lr: 5e-4}
batch_size: 16
epochs: 6
validation: {share: 0.2}
