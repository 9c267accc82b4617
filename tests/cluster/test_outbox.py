import asyncio
import random

from lockstep.cluster.rpc import outbox
from lockstep.engine.request import Candidate, Output, Token


def test_first_and_last_outputs_leave_at_once_and_the_rest_together(monkeypatch):
    monkeypatch.setattr(outbox, "_MIN_INTERVAL_S", 3600)
    monkeypatch.setattr(outbox, "_MAX_INTERVAL_S", 3600)

    async def scenario():
        box = outbox.Outbox()
        box.put(Output("a", [Token(1)]))
        await box.due()
        assert box.take(None).outputs == [Output("a", [Token(1)])]

        taking = asyncio.create_task(box.due())
        for token in (2, 3):
            box.put(Output("a", [Token(token)]))
            await asyncio.sleep(0.01)
        assert not taking.done()
        box.put(Output("a", [Token(4)], finish_reason="stop"))
        await taking
        assert box.take(None).outputs == [
            Output("a", [Token(2), Token(3), Token(4)], finish_reason="stop")
        ]

    asyncio.run(scenario())


def test_large_outputs_leave_in_bounded_pieces_after_small_ones_and_arrive_whole():
    def output(name, rng):
        def run():
            alternatives = (Candidate(1, -1.0),) * rng.choice([0, 20])
            return [Token(at, -1.0, alternatives) for at in range(rng.choice([1, 700, 12_000]))]

        return Output(name, run(), run(), finish_reason="stop")

    box, received = outbox.Outbox(), {}
    for seed in range(8):
        box.put(output(str(seed), random.Random(seed)))
    box.put(small := Output("small", [Token(1)]))
    while box.outputs:
        pieces = box.take(None).outputs
        counts = (
            1 + len(it.alternatives) for each in pieces for it in each.tokens + each.prompt_tokens
        )
        assert 0 < sum(counts) <= 10_000
        for piece in pieces:
            whole = received.setdefault(piece.request_id, Output(piece.request_id))
            assert not whole.is_last and (piece.tokens or not piece.is_last)
            whole.extend(piece)
    assert next(iter(received)) == "small" and received.pop("small") == small
    assert received == {str(seed): output(str(seed), random.Random(seed)) for seed in range(8)}
