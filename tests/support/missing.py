"""What a test needs and this machine lacks."""

import os

import pytest


def skip_or_fail(reason):
    """CI installs everything, so there a skip would hide a test that never ran."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
