"""Using a trained model: its loss on data, and its answers."""
