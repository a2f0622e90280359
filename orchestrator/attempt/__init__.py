"""The life of one try."""
