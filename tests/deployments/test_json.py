"""Reading and writing JSON in pieces, against doing it at once."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.deployments.http.json_writing import LazyList, json_pieces
from lockstep.engine import json_reading
from lockstep.engine.json_reading import MAX_DEPTH, MAX_NODES, PIECE_BYTES, parse_json

TEXTS = st.text('ab\\",:[]{} \né🦜', max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXTS,
    lambda values: st.lists(values, max_size=6) | st.dictionaries(TEXTS, values, max_size=6),
)
SEEDED = settings(derandomize=True, deadline=None, database=None)


@settings(SEEDED, max_examples=300)
@given(VALUES, st.sampled_from([None, 0, 9]), st.booleans(), st.integers(2, 40))
def test_pieces_of_any_size_parse_to_the_same(value, indent, ensure_ascii, piece_bytes):
    content = f" {json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)}\r\n".encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reading, "PIECE_BYTES", piece_bytes)
        assert json.dumps(parse_json(content)) == json.dumps(value)


def test_the_parser_never_gets_more_than_a_piece_of_numbers(monkeypatch):
    sizes, from_json = [], json_reading.from_json
    monkeypatch.setattr(
        json_reading, "from_json", lambda piece: sizes.append(len(piece)) or from_json(piece)
    )
    value = {"a": 1, "prompt": [list(range(50_000)), [7], list(range(50_000))], "z": {}}
    assert parse_json(json.dumps(value).encode()) == value
    assert max(sizes) <= PIECE_BYTES + 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[1,,2]", "malformed"),
        (b"[1,]", "malformed"),
        (b'{"a": [1}', "malformed"),
        (b'["a", "b', "truncated"),
        (b"[1] 2", "trailing"),
        (b'["\\ud800"]', None),
        (b'["\xff"]', None),
        (b"[" * (MAX_DEPTH + 1) + b"]" * (MAX_DEPTH + 1), "nested over"),
        (b"[" * 100_000, "nested over"),
        (b"[%b[]]" % (b"[]," * MAX_NODES), "arrays, objects and keys"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_long_document_that_is_wrong_is_refused(content, cause):
    with pytest.raises(ValueError, match=cause):
        parse_json(b" " * PIECE_BYTES + content)


def test_brackets_in_strings_count_toward_no_limit():
    value = ['\\"[{:' * MAX_NODES]
    assert parse_json(json.dumps(value).encode()) == value
    assert parse_json(b"[%b]" % (b" " * PIECE_BYTES * 2)) == []


@SEEDED
@given(VALUES, st.integers(1, 4), st.booleans())
def test_lazy_lists_are_written_as_lists(value, batch, ensure_ascii):
    def lazy(value):
        if isinstance(value, dict):
            return {key: lazy(item) for key, item in value.items()}
        return LazyList(map(lazy, value), batch) if isinstance(value, list) else value

    written = b"".join(json_pieces(lazy(value), ensure_ascii))
    assert json.loads(written) == value
    assert written.isascii() or not ensure_ascii
