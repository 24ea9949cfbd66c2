"""`save` and `load`, and the one reading of a file that all tools share."""
