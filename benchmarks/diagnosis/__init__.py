"""How often `diagnose` is right, and where its constants come from."""
