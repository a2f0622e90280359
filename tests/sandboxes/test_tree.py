import os
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from sandboxes.guest import tree

PATHS = st.lists(st.sampled_from(["a", "b", "..", ".", ""]), min_size=1, max_size=4).map("/".join)
ENTRIES = st.tuples(st.sampled_from([tree._FILE, tree._FOLDER, tree._LINK]), PATHS, PATHS)


@given(st.lists(ENTRIES, max_size=12))
def test_no_stream_writes_or_links_outside_its_folder(entries):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve() / "one/two"
        unpacker = tree.Unpacker(str(root))
        for kind, path, note in entries:
            # The refused entry is the last that a real collection reads.
            with suppress(tree.TreeError):
                unpacker.feed(tree._entry(kind, path, "" if kind == tree._FOLDER else note))
                continue
            break
        with suppress(tree.TreeError):
            unpacker.feed(tree._entry(tree._END, ""))
            unpacker.finish()
        unpacker.close()
        assert (os.listdir(name), os.listdir(root.parent)) == (["one"], ["two"])
        assert all(Path(os.path.realpath(root / link)).is_relative_to(root) for link in unpacker.links)
