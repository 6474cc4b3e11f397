# SmolLM2 135M, GRPO with a tool and LoRA. Needs one 4 GB card, 8 GB host memory.
extends: smollm2_135M_grpo
grpo: {tools: [memtune.agents.demo:stock], max_new_tokens: 48, max_turns: 2}
dataset:
  source: demo_stock
  max_seq_len: 448
  system_prompt: >-
    Call the tool, and then answer with its number. For gold rings, write:
    <tool_call>{"name": "stock", "arguments": {"item": "gold rings"}}</tool_call>
batch_size: 1
gradient_accumulation_steps: 4
max_steps: 20
validation: {every_n_steps: 10}
