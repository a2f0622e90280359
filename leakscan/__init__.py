"""Finds what must not be in files: unpack, decode, match, report. `leakscan.scan.scan` is the way in."""
