"""One typed function for each command. The names in `unlearn` are the public ones."""
