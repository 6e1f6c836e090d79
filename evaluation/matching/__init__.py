"""Whether a text reveals a value."""
