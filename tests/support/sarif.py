"""Checks a document against the schema of SARIF 2.1.0."""

import json
import re
from pathlib import Path

import jsonschema

from tests.support.missing import skip_or_fail

_SCHEMA = Path(__file__).parents[2] / ".venv/sarif/schema.json"
_URI = re.compile(r"(?:[\w.~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*", re.ASCII)


def validate(document):
    if not _SCHEMA.exists():
        skip_or_fail("run scripts/fetch-sarif-schema first")
    schema = json.loads(_SCHEMA.read_text())
    formats = jsonschema.FormatChecker()
    for name in ("uri", "uri-reference"):  # which jsonschema lets pass without a further package
        formats.checks(name)(lambda value: not isinstance(value, str) or bool(_URI.fullmatch(value)))
    jsonschema.validate(document, schema, format_checker=formats)
