"""The model proxy behind a door: it holds the real key, meters calls and enforces the caps."""
