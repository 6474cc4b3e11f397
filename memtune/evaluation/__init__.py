"""Having an engine answer prompts, and scoring the answers."""
