"""Trainers, each on a job that a benchmark describes. The peers run in environments that may lack memtune."""

# On the null GPU, a job's last steps run with real token ids, labels and masks. A loader may fetch a batch or two ahead.
TRUE_INTEGER_STEPS = 3
