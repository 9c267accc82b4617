import re
import threading

import pytest

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import RequestError
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.grammars import regex_grammar
from support.engines import driving, ids, request
from support.families import WRITERS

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
