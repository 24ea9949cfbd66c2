"""`verify`: whether a policy and its environment still do what a file recorded."""
