"""The Docker command's own settings, as a user would have them."""

import hashlib
import json

import docker as sdk


def engine_socket():
    return sdk.from_env().api._custom_adapter.socket_path


def write_context(config, name, address, is_current):
    (meta := config / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest()).mkdir(parents=True)
    (meta / "meta.json").write_text(
        json.dumps({"Name": name, "Metadata": {}, "Endpoints": {"docker": {"Host": address}}})
    )
    (config / "config.json").write_text(json.dumps({"currentContext": name} if is_current else {}))
