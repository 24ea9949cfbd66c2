"""Playing a policy, and checking it against what a file recorded or its statistics expect."""
