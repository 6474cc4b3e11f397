"""Conversations as text, for any chat template. Each answer is trained as it is met at inference."""
