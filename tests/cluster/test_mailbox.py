import asyncio

from lockstep.cluster import mailbox
from lockstep.engine.request import Output, Token


def test_first_and_last_outputs_leave_at_once_and_the_rest_together(monkeypatch):
    monkeypatch.setattr(mailbox, "_BRISKEST_PACE_S", 3600)
    monkeypatch.setattr(mailbox, "_SLOWEST_PACE_S", 3600)

    async def scenario():
        box = mailbox.Mailbox()
        box.put(Output("a", [Token(1)]))
        assert (await box.take()).outputs == {"a": Output("a", [Token(1)])}

        taking = asyncio.create_task(box.take())
        for token in (2, 3):
            box.put(Output("a", [Token(token)]))
            await asyncio.sleep(0.01)
        assert not taking.done()
        box.put(Output("a", [Token(4)], finish_reason="stop"))
        assert (await taking).outputs == {
            "a": Output("a", [Token(2), Token(3), Token(4)], finish_reason="stop")
        }

    asyncio.run(scenario())
