"""`diagnose`: why a log of observations does not suit a policy."""
