"""The Seatbelt backend, for macOS. The guest stays outside, and confines each command that it starts."""
