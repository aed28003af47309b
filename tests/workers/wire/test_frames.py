import struct

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.wire.memory import blocks
from workers.wire.memory.blocks import Block
from workers.wire.protocol.base import MAX_MESSAGE_BYTES, Message, Parcel
from workers.wire.protocol.frames import (
    KINDS,
    MAX_ENVELOPE_BYTES,
    BadFrame,
    FrameReader,
    FrameWriter,
)
from workers.wire.protocol.supervisor import Heartbeat
from workers.wire.protocol.worker import BatchResult

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)

# A stream is a list of messages, and each message a list of values: inline, or in a block.
streams = st.lists(
    st.lists(st.tuples(st.booleans(), st.binary(min_size=1)), max_size=3), min_size=1
)
structures = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.integers(0, 9), inner),
    max_leaves=8,
)


def encode(values):
    def payload(in_block, data):
        block = Block(len(data), [memoryview(data)])
        return Parcel([len(data)], block) if in_block else data

    chunks, _ = FrameWriter(False).frame(BatchResult([payload(*value) for value in values], 0.0))
    return b"".join(chunks)


def decode(message):
    return [
        (True, bytes(value.block.view())) if isinstance(value, Parcel) else (False, value)
        for value in message.values
    ]


def framed(structure):
    envelope = msgspec.msgpack.encode(structure)
    return struct.pack("<I", len(envelope)) + envelope


def parse_or_refuse(data):
    """Any other exception would take the reader's whole process down."""
    try:
        messages = FrameReader().feed(data)
    except BadFrame:
        return
    assert all(isinstance(message, Message) for message in messages)


@seeded
@given(streams, st.lists(st.integers(1, 40), min_size=1), st.booleans())
def test_messages_survive_any_division_into_reads(stream, sizes, reads_into_gaps):
    data, reader, received = b"".join(map(encode, stream)), FrameReader(), []
    while data:
        sizes.append(size := min(sizes.pop(0), len(data)))
        if reads_into_gaps and (gap := reader.gap()) is not None:
            size = min(size, len(gap))
            gap[:size] = data[:size]
            received += reader.filled(size)
        else:
            received += reader.feed(data[:size])
        data = data[size:]
    assert list(map(decode, received)) == stream


@seeded
@given(streams, st.data())
def test_a_truncated_stream_gives_only_its_whole_messages(stream, draws):
    *whole, last = map(encode, stream)
    cut = draws.draw(st.integers(0, len(last) - 1))
    assert list(map(decode, FrameReader().feed(b"".join(whole) + last[:cut]))) == stream[:-1]


@seeded
@given(st.binary())
def test_garbage_raises_nothing_but_bad_frame(garbage):
    parse_or_refuse(garbage)
    parse_or_refuse(struct.pack("<I", len(garbage)) + garbage)


@seeded
@given(streams, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1))
def test_a_damaged_stream_raises_nothing_but_bad_frame(stream, damage):
    data = bytearray(b"".join(map(encode, stream)))
    for at, byte in damage:
        data[at % len(data)] = byte
    parse_or_refuse(bytes(data))


@seeded
@given(st.sampled_from(KINDS), st.lists(structures, max_size=5), structures)
def test_fields_of_the_wrong_shape_raise_nothing_but_bad_frame(kind, fields, block):
    parse_or_refuse(framed([kind.__name__, *fields]))
    parse_or_refuse(framed(["BatchResult", [[[1], block]], 0.0]))


def test_an_oversized_frame_is_refused_on_its_length_alone():
    reader = FrameReader()
    assert reader.feed(framed(["Heartbeat"])) == [Heartbeat()]
    with pytest.raises(BadFrame, match="the limit is"):
        reader.feed(struct.pack("<I", MAX_ENVELOPE_BYTES + 1))


@pytest.mark.parametrize("size", [0, -1, MAX_MESSAGE_BYTES + 1])
def test_a_block_of_an_impossible_size_is_refused(size):
    with pytest.raises(BadFrame, match="a block claims"):
        FrameReader().feed(framed(["BatchResult", [[[1], [size, False]]], 0.0]))


def test_a_block_that_this_machine_cannot_hold_is_refused(monkeypatch):
    def exhausted(size):
        raise MemoryError

    monkeypatch.setattr(blocks, "private_block", exhausted)
    with pytest.raises(BadFrame):
        FrameReader().feed(encode([(True, b"data")]))


def test_shared_memory_without_its_descriptor_is_refused():
    with pytest.raises(BadFrame, match="descriptor did not arrive"):
        FrameReader().feed(framed(["BatchResult", [[[1], [64, True]]], 0.0]))
