"""The folder that holds everything a sweep produced."""
