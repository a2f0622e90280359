"""Ratios, each measured within one run. `make bench` runs them, and docs/figures.md has the method."""
