import json
import re
import threading

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import RequestError
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.grammars import json_grammar, regex_grammar
from support.engines import driving, ids, request
from support.families import WRITERS
from support.grammars import walk
from support.models import tokenizer_in

PATTERN = r"the 鬱[a-z]{40}!"


def constrained(seed=0):
    return request([5, 6, 7], max_tokens=90, seed=seed, grammar=regex_grammar(PATTERN))


@pytest.mark.parametrize("family", ["llama", "chatglm3", "qwen"])
def test_a_grammar_holds_on_every_kind_of_tokenizer_and_through_preemption(family, tmp_path):
    WRITERS[family](tmp_path)
    tokenizer = Checkpoint.open(tmp_path).tokenizer
    with driving(tmp_path, kv_cache_tokens=96) as driver:
        together = driver.run(*map(constrained, range(6)))
        assert driver.engine.load.preemptions > 0
        for seed, output in enumerate(together):
            assert re.fullmatch(PATTERN, decode(tokenizer, ids(output), tokenizer.control_ids))
            assert (output.finish_reason, output.tokens) == (
                "stop",
                driver.run(constrained(seed))[0].tokens,
            )


def test_a_slow_or_bad_grammar_holds_up_nobody_and_can_be_cancelled(tiny_model, monkeypatch):
    with driving(tiny_model) as driver:
        grammars, release = driver.engine.executor.sampler.grammars, threading.Event()
        assert isinstance(driver.run(request([5], grammar="start: absent"))[0].error, RequestError)

        compile = grammars.compile
        monkeypatch.setattr(grammars, "compile", lambda text: release.wait(60) and compile(text))
        driver.engine.submit([slow := constrained()])
        assert len(driver.tokens([5], max_tokens=9, ignore_eos=True)) == 9
        driver.engine.cancel([slow.id])
        release.set()
        (other,) = driver.run(constrained(1))
        assert driver.engine.load.generated_tokens == 9 + len(other.tokens)


def object_of(properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": list(properties)[::2]}


SCHEMAS = st.recursive(
    st.sampled_from(
        [
            {"type": ["boolean", "null"]},
            {"type": "integer", "minimum": -7, "exclusiveMaximum": 130, "multipleOf": 3},
            {"type": "number", "minimum": 0.5, "maximum": 2},
            {"type": "string", "minLength": 1, "maxLength": 3},
            {"type": "string", "pattern": "^[a-c]{2}/[0-9]$"},
            {"enum": ["鬱", "</s>", 'a"\\', [1], None]},
        ]
    ),
    lambda inner: st.one_of(
        inner.map(lambda items: {"type": "array", "items": items, "minItems": 1, "maxItems": 2}),
        st.lists(inner, min_size=1, max_size=2).map(lambda each: {"anyOf": each}),
        st.dictionaries(st.sampled_from(["a", "ab", "鬱", '"']), inner).map(object_of),
    ),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(schema=SCHEMAS, seed=st.integers(0, 99))
def test_whatever_a_schema_s_grammar_allows_validates(tiny_model, schema, seed):
    text = walk(tokenizer_in(tiny_model), json_grammar(schema), seed)
    jsonschema.validate(json.loads(text), schema)
