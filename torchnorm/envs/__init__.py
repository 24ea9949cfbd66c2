"""Environments: making them, recognizing them, and stepping them as one batch."""
