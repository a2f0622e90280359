"""Which try runs when, and where."""
