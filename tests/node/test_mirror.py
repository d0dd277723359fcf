"""The copy of the API server's objects, when a write's answer and the watch cross."""

import json
from types import SimpleNamespace

import msgspec

from dra_driver.cluster.mirror import Mirror


def thing(version):
    return {"metadata": {"name": "slice", "resourceVersion": str(version)}}


def mirror_after(*events):
    api = SimpleNamespace(
        get=lambda where, kind, query: msgspec.json.decode(
            b'{"metadata": {"resourceVersion": "9"}}', type=kind
        ),
        lines=lambda *_: [json.dumps({"type": kind, "object": thing(version)}) for kind, version in events],
    )
    mirror = Mirror(api, "/slices", "", dict)
    mirror.follow()
    return mirror


def test_a_write_shows_before_the_watch_brings_it():
    mirror = mirror_after(("ADDED", 10))
    mirror.note(thing(11))
    assert mirror.items == [thing(11)]


def test_a_late_answer_does_not_bring_back_what_has_been_deleted_since():
    mirror = mirror_after(("ADDED", 10), ("DELETED", 11))
    mirror.note(thing(10))
    assert mirror.items == []


def test_a_late_answer_to_a_deletion_spares_what_has_been_made_since():
    mirror = mirror_after(("ADDED", 10), ("DELETED", 11), ("ADDED", 12))
    mirror.note(thing(10), deleted=True)
    assert mirror.items == [thing(12)]
