"""A message's way through a worker. docs/architecture.md walks through it."""
