import os


def test_a_coordinator_starts_on_a_python_without_memfd(start, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert start(0).schedule(abs, -1).fetch() == 1
