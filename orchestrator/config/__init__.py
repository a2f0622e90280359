"""Sweep files and tasks: read, checked and expanded into a plan."""
