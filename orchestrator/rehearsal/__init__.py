"""A simulated provider that plays scripts, so that a sweep can be tried for nothing."""
