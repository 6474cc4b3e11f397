# Llama 3.1 8B, GRPO with QLoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_8B_qlora
grpo: {rewards: [number], generations: 8, max_new_tokens: 1024}
dataset: {source: openai/gsm8k, name: main, packed: false, max_seq_len: auto}
optimizer: {lr: 1e-5}
examples_per_step: auto  # on a small file, steps are smaller than the batch below
batch_size: 1
gradient_accumulation_steps: 2
