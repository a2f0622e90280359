"""Runs AI-agent evaluations. The public interface is the `orchestrate` command and its files."""
