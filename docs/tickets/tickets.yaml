# The tutorial's classifier. The tickets beside this file are model-written, and under the project's licence.
extends: smollm2_135M_lora
lora: {rank: 16, alpha: 32}
dataset:
  source: memtune/data/demos/demo_tickets.csv
  columns: {question: text, answer: category}
  system_prompt: Name the category of this ticket.
  packed: false
batch_size: 16
epochs: 6
validation:
  share: 0.1
  metrics: [exact_match]
  max_new_tokens: 16
  samples: 3
  at_start: true
  keep_best: true
