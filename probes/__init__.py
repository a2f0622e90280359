"""Isolation checks, run in the very sandbox that the agent is about to use."""
