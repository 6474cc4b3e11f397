"""From a config to a model on the meta device, and to the first value of each of its tensors."""
