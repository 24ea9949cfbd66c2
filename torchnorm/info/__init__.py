"""What is known about a policy, apart from its weights."""
