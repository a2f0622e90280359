"""Turns what an agent left into rewards."""
