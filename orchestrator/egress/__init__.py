"""The egress door: a logging proxy that leads only to hosts that a sweep grants."""
