"""Runs a whole policy as one kernel, on the module's live weights."""
