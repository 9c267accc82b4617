"""When the leader plans its next step."""

import time

from support.engines import driving, random_prompt, request


def test_a_request_that_arrives_during_a_long_step_is_in_the_next(tiny_model, monkeypatch):
    first, second = (
        request(random_prompt(40, seed), max_tokens=3, ignore_eos=True) for seed in (1, 2)
    )
    steps = []
    with driving(tiny_model) as driver:
        launch = driver.engine.executor.launch

        def interrupted(step):
            steps.append({chunk.request.id for chunk in step})
            if len(steps) == 1:
                time.sleep(0.1)  # time to plan ahead, for a loop that would
                driver.engine.submit([second])
            return launch(step)

        monkeypatch.setattr(driver.engine.executor, "launch", interrupted)
        driver.run(first)
    assert steps[:2] == [{first.id}, {first.id, second.id}]
