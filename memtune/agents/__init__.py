"""Agents: the tools and environments that a user names, and the episodes that a model plays with them."""
