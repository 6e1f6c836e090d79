"""File formats, column mapping, and parsing rows into records."""
