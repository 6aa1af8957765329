"""Talking to Redis, and what every script has in common."""
