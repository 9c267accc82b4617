"""Detokenising and stop strings, against the tokenizer's own decoding and a plain search."""

import cProfile
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.engine.errors import RequestError
from lockstep.engine.request import Output, Token
from lockstep.engine.text.bans import BannedWords, BanTracker, TokenIndex
from lockstep.engine.text.detokenizer import Detokenizer
from lockstep.engine.text.phrases import PhraseMatcher
from lockstep.engine.text.reply import Delta, Reply
from lockstep.engine.text.stops import StopFinder
from support.engines import request
from support.models import tokenizer_in

TEXTS = st.lists(
    st.sampled_from([" ", "  ", "\n", "The", "bridge", "鬱蒼", "🦜", "é", "</s>", "<|im_end|>"])
)
index_of = cache(TokenIndex)


@pytest.fixture(scope="module", params=["real_model", "tiny_model"])
def tokenizer(request):
    return tokenizer_in(request.getfixturevalue(request.param))


@given(words=TEXTS, cut=st.integers(0, 30), skip=st.booleans())
def test_a_prompt_and_its_continuation_are_one_decoding(tokenizer, words, cut, skip):
    tokens = tokenizer.encode("".join(words))
    skipped = tokenizer.control_ids if skip else frozenset()
    head = Detokenizer(tokenizer, skipped)
    tail = Detokenizer(tokenizer, skipped, after=tokens[:cut])
    text = "".join([*map(head.add, tokens[:cut]), *map(tail.add, tokens[cut:]), tail.finish()])
    assert text == tokenizer.vocabulary._backend.decode(tokens, skip_special_tokens=skip)


def test_every_token_decodes_as_the_library_decodes_it(tokenizer):
    for token in range(tokenizer.token_count):
        detokenizer = Detokenizer(tokenizer, frozenset())
        text = detokenizer.add(token) + detokenizer.finish()
        assert text == tokenizer.vocabulary._backend.decode([token], skip_special_tokens=False)


@given(
    pieces=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
    include=st.booleans(),
)
def test_a_stop_string_is_found_however_the_text_is_cut(pieces, stops, include):
    whole, finder, shown = "".join(pieces), StopFinder(stops, include), ""
    for piece in pieces:
        shown += finder.add(piece)
        if finder.found:
            break
    matches = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    end, start = min(matches, default=(len(whole), len(whole)))
    assert shown + finder.finish() == whole[: end if include else start]
    assert finder.found == (whole[start:end] or None)


@settings(derandomize=True)
@given(words=TEXTS, data=st.data(), include=st.booleans())
def test_joined_deltas_are_the_whole_reply_for_any_stop_list(tokenizer, words, data, include):
    text = "".join(words)
    spans = data.draw(st.lists(st.tuples(st.integers(0, len(text)), st.integers(1, 6)), max_size=4))
    stops = [text[start : start + length] or "absent" for start, length in spans]
    tokens = list(map(Token, tokenizer.encode(text, add_special_tokens=False)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(tokens)))))

    def read(cuts):
        reply = Reply(tokenizer, request([300], stop=stops, include_stop_str_in_output=include))
        whole = Delta()
        for start, end in pairwise([0, *cuts, None]):
            if not whole.finish_reason:
                finish_reason = "length" if end is None else None
                whole.extend(reply.add(Output("", tokens[start:end], finish_reason=finish_reason)))
        return whole

    assert read(cuts) == read([])
    assert include or not any(stop in read(cuts).text for stop in stops)


def test_only_a_possible_start_of_a_stop_is_held_back():
    finder = StopFinder(["END"], include_stop=False)
    assert [finder.add(piece) for piece in ("the E", "N", "VY")] == ["the ", "", "ENVY"]


@pytest.mark.parametrize(
    ("min_tokens", "text"), [(0, " one"), (2, " one, two"), (4, " one, two, three")]
)
def test_min_tokens_defers_stop_strings(real_model, min_tokens, text):
    tokenizer = tokenizer_in(real_model)
    reply = Reply(tokenizer, request([5], stop=[","], min_tokens=min_tokens))
    delta = reply.add(Output("", list(map(Token, tokenizer.encode(" one, two, three, four")))))
    assert (delta.text, delta.finish_reason, delta.stop_reason) == (text, "stop", ",")
    assert len(reply.generated) == min_tokens + 2


def test_the_beginning_token_is_added_once_unless_the_caller_insists(tiny_model):
    tokenizer = tokenizer_in(tiny_model)
    for text, switch, count in [
        ("The", None, 1),
        ("<s>The", None, 1),
        ("<s><s>The", None, 2),
        ("<s>The", True, 2),
        ("The", False, 0),
    ]:
        assert tokenizer.encode(text, switch).count(1) == count


@settings(max_examples=40)
@given(
    words=st.lists(
        st.sampled_from(["the", "e b", "aa", "aab", "鬱蒼", "idge.", "\n"]), min_size=1, max_size=3
    ),
    said=st.lists(st.sampled_from(["t", "th", "a", "e", " br", "鬱", "</s>", "i"]), max_size=4).map(
        "".join
    ),
)
def test_exactly_the_tokens_that_would_complete_a_word_are_banned(tokenizer, words, said):
    generated = tokenizer.encode(said, add_special_tokens=False)
    before = b"".join(tokenizer.bytes_of(t) for t in generated if t not in tokenizer.control_ids)
    ends = [
        (word, before[max(0, len(before) - len(word) + 1) :]) for word in map(str.encode, words)
    ]
    expected = {
        token
        for token in set(range(tokenizer.token_count)) - tokenizer.control_ids
        if any(word in end + tokenizer.bytes_of(token) for word, end in ends)
    }
    index = index_of(tokenizer)
    banned = BannedWords(index, words)
    resumed, all_along = BanTracker(banned), BanTracker(banned)
    for length in range(len(generated)):
        all_along.banned_after(generated[:length])
    for tracker in (resumed, all_along):
        assert {*banned.always(), *index.ids(tracker.banned_after(generated))} == expected


@given(
    phrases=st.lists(st.text("abc", min_size=1, max_size=6), max_size=8),
    texts=st.lists(st.text("abcd", max_size=30), max_size=3),
)
def test_a_matcher_knows_every_phrase_that_a_text_has_begun_or_ended(phrases, texts):
    matcher = PhraseMatcher(phrases)
    for text in texts:
        for end, state in enumerate(matcher.states(matcher.start, text), start=1):
            ends = [text[start:end] for start in range(end)]
            begun = [each for each in ends if any(phrase.startswith(each) for phrase in phrases)]
            assert state.length == max(map(len, begun), default=0)
            assert state.match_length == max(map(len, {*ends} & {*phrases}), default=0)


@pytest.mark.parametrize("kind", ["stop", "bad_words"])
def test_the_most_and_longest_phrases_cost_a_further_choice_no_more_than_one(tokenizer, kind):
    tokens = tokenizer.encode("a " * 200, add_special_tokens=False)

    def calls(phrases):
        words, profile = BannedWords(index_of(tokenizer), phrases), cProfile.Profile()
        choices = [(StopFinder(phrases, False), BanTracker(words)) for _ in range(2)]
        for finder, tracker in choices:
            profile.clear()
            with profile:
                for length in range(len(tokens)):
                    finder.add("a ") if kind == "stop" else tracker.banned_after(tokens[:length])
        return sum(entry.callcount for entry in profile.getstats())

    assert calls([f"{'a ' * 509}{number:03}" for number in range(256)]) <= 1.05 * calls(["a a b"])


def test_an_error_that_comes_with_earlier_tokens_counts_only_if_they_did_not_stop(tiny_model):
    tokenizer = tokenizer_in(tiny_model)
    tokens = list(map(Token, tokenizer.encode("one two", add_special_tokens=False)))
    merged = Output("", tokens, error=RequestError("a dead end"))
    assert Reply(tokenizer, request([300], stop=["tw"])).add(merged).finish_reason == "stop"
    with pytest.raises(RequestError, match="a dead end"):
        Reply(tokenizer, request([300], stop=["three"])).add(merged)
