"""What a run leaves on disk: checkpoints to resume from, and models and adapters for other tools."""
