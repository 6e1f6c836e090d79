"""The built-in benchmark of synthetic people, and decoy values."""
