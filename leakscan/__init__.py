"""Finds known values in files: unpack, match in every encoding, report."""
