"""How often `diagnose` is right about the logs of walking robots."""
