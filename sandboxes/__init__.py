"""Sandboxes that have no network and are driven over one byte stream. Internal: see docs/design.md."""
