import pytest

from sandboxes.bubblewrap_advice import fix_for


@pytest.mark.parametrize(
    ("setting", "value", "words"),
    [
        ("kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_parser"),
        ("kernel/unprivileged_userns_clone", "0", "unprivileged_userns_clone=1"),
        ("user/max_user_namespaces", "0", "max_user_namespaces=15000"),
        ("kernel/apparmor_restrict_unprivileged_userns", "0", "In a container"),
    ],
)
def test_the_advice_names_what_forbids_namespaces(tmp_path, setting, value, words):
    (tmp_path / setting).parent.mkdir()
    (tmp_path / setting).write_text(f"{value}\n")
    assert words in fix_for("bwrap: setting up uid map: Permission denied", tmp_path)
