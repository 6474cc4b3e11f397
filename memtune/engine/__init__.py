"""The training step: the order of work, recompute, offload and sharding."""
