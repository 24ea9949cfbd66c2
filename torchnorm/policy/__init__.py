"""One way to get actions from anything that acts, and the one loop in which it plays."""
