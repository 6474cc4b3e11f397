# SmolLM2 135M, GRPO with a tool and LoRA. Needs one 4 GB card, 8 GB host memory.
extends: smollm2_135M_grpo
grpo: {tools: [memtune.agents.demo:stock], max_new_tokens: 48, max_turns: 2}
dataset: {source: demo_stock, transform: memtune.agents.demo:after_an_example, max_seq_len: 448}
batch_size: 1
gradient_accumulation_steps: 4
max_steps: 30
validation: {every_n_steps: 10}
