"""A value in each encoding, in each container."""

import os

import pytest

from leakscan.match import Needle
from leakscan.scan import Search, scan
from tests.support.disguises import CONTAINERS, ENCODINGS, DoesNotFit

START = "canary-5d1e0b77-"
CANARY, NEIGHBOUR = START + "3f9a1c07be52d846a90c7e13f5b28d64", START + "c47e02b9a1d3f8650e7b94c21d6a3f08"
OTHER_SWEEPS = CANARY.replace("5d1e", "6d1e")
SEARCH = Search([Needle("canary", "c", CANARY), Needle("neighbour", "n", START)])


# A neighbour's is found by decoding alone, since its encoded forms cannot be known beforehand.
@pytest.mark.parametrize(
    ("value", "kinds"),
    [(CANARY, {"canary"}), (NEIGHBOUR, {"neighbour"}), (OTHER_SWEEPS, set())],
    ids=["canary", "neighbour", "near miss"],
)
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_encoding_in_this_container(tmp_path, container, value, kinds):
    placed = set()
    for number, (name, encode) in enumerate(ENCODINGS.items()):
        (folder := tmp_path / str(number)).mkdir()
        try:
            CONTAINERS[container](folder, encode(f"It is {value}.".encode()))
            placed.add(name)
        except DoesNotFit:
            pass
    report = scan({name: tmp_path / name for name in os.listdir(tmp_path)}, SEARCH)
    found = {name: set() for name in placed}
    for finding in report.findings:
        found[list(ENCODINGS)[int(finding.path.split("/")[0])]].add(finding.kind)
    assert len(placed) >= 20 and {name: got for name, got in found.items() if got != kinds} == {}
    assert report.unread == [] and value[-20:] not in str(report.to_json())
