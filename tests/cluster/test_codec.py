"""Messages keep their bits on the wire, and the protocol's version follows their schema."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct

from lockstep.cluster.rpc.codec import RequestBatchBuilder, decode, encode, requests_in, version_of
from lockstep.cluster.rpc.messages import OutputBatch, ReplicaStatus
from lockstep.engine.errors import GenerationError, RequestError, UnavailableError
from lockstep.engine.request import Candidate, Output, Request, SamplingParams, Token
from lockstep.engine.scheduling.scheduler import Load

SETTINGS = st.builds(
    SamplingParams,
    seed=st.integers(-(2**63), 2**64 - 1),
    temperature=st.floats(0, 1000),
    logit_bias=st.dictionaries(st.integers(0, 2**40), st.floats(-100, 100)),
    stop=st.lists(st.text(min_size=1)),
    allowed_token_ids=st.none() | st.just([1, 2]),
    grammar=st.none() | st.text(),
)


def through_the_wire(output):
    return decode(encode(OutputBatch(ReplicaStatus(Load(0, 0, 16, 0, 0, 0)), [output]))).outputs[0]


@settings(derandomize=True, max_examples=20, deadline=None)
@given(SETTINGS, st.text())
def test_the_choices_of_a_call_arrive_equal_and_still_share_their_parts(params, salt):
    builder, prompt = RequestBatchBuilder(), [1, 2, 3]
    sent = [Request(prompt, params, choice, [4] * choice, salt) for choice in range(3)]
    for request in sent:
        builder.add(request)
    first, *others = requests_in(decode(encode(builder.build())))
    assert [first, *others] == sent
    assert all(each.prompt is first.prompt and each.params is first.params for each in others)


def test_log_probabilities_keep_every_bit():
    token = Token(5, -1 / 3, (Candidate(6, -math.inf), Candidate(7, -5e-324)))
    output = Output("a", [token], [Token(1)], cached_tokens=16, finish_reason="stop")
    assert through_the_wire(output) == output


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RequestError("too long", "prompt"), RequestError),
        (RequestError("banned"), RequestError),
        (UnavailableError("stopped"), UnavailableError),
        (KeyError("anything"), GenerationError),
    ],
)
def test_an_error_keeps_its_kind_its_message_and_its_field(error, kind):
    arrived = through_the_wire(Output("a", error=error)).error
    assert (type(arrived), str(arrived), vars(arrived)) == (kind, str(error), vars(error))


def test_an_error_that_quotes_half_a_character_can_be_sent():
    assert str(through_the_wire(Output("a", error=RequestError("a\ud800"))).error) == "a?"


def test_the_version_follows_fields_and_their_types_but_not_names_of_classes():
    class Old(Struct):
        tokens: list[Token]

    class Renamed(Struct):
        """And documented."""

        tokens: list[Token]

    class Retyped(Struct):
        tokens: list[Candidate]

    class Wider(SamplingParams):
        adapter: str = ""

    version = version_of(Old, SamplingParams)
    assert version == version_of(Renamed, SamplingParams)
    assert len({version, version_of(Retyped, SamplingParams), version_of(Old, Wider)}) == 3
