# Llama 3.1 8B, GRPO with a tool, in full, with 8-bit state on the host. Needs one 24 GB card, 32 GB host memory.
extends: llama3_8B_lowmem
grpo: {tools: [memtune.agents.demo:stock], rewards: [number], generations: 8, max_new_tokens: 192, max_turns: 4}
dataset: {source: demo_stock, packed: false, max_seq_len: 1024}
optimizer: {lr: 1e-6}
examples_per_step: auto  # on a small file, steps are smaller than the batch below
batch_size: 1
gradient_accumulation_steps: 2
