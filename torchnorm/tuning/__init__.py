"""Changes a trained module's inputs or statistics, and keeps what it computes."""
