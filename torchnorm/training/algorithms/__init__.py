"""Each algorithm's hyperparameters and losses."""
