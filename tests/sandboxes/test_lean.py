import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxes.guest import lean
from tests.support.properties import examples

TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udcff"))  # a name's undecodable byte
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)


@examples(100)
@given(VALUES)
def test_it_reads_and_writes_what_the_standard_library_does(value):
    assert repr(lean.from_json(json.dumps(value).encode())) == repr(value)
    assert repr(json.loads(lean.to_json(value))) == repr(value)


def test_only_the_named_errors_are_suppressed():
    with pytest.raises(KeyError):
        with lean.suppress(OSError):
            raise FileNotFoundError
        with lean.suppress(OSError):
            raise KeyError


def test_the_guest_starts_without_the_slow_modules():
    code = "import sys, sandboxes.guest.main; print(*sys.modules)"
    root = lean.__file__.removesuffix("sandboxes/guest/lean.py")
    loaded = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=root, text=True).split()
    assert "sandboxes.guest.link" in loaded and not {"re", "enum", "collections"} & set(loaded)
