"""Seeded streams of every kind, and what their readers saw."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import httpx
from prometheus_client.parser import text_string_to_metric_families

_KINDS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_k": 40, "top_p": 0.9},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"n": 3},
    {"stop": ["bridge is", "tea:", "wa"], "min_tokens": 60},
    {"bad_words": ["the", "e a"]},
    {"logprobs": 2, "echo": True},
    {"structured_outputs": {"regex": "([a-z]{2,6} ){40}"}, "ignore_eos": False},
]


def mixed_bodies(how_many, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": [rng.randrange(3, 360) for _ in range(rng.choice([3, 40, 200]))],
            "max_tokens": rng.randrange(100, 400),
            "seed": index,
            "ignore_eos": True,
            **_KINDS[index % len(_KINDS)],
        }
        for index in range(how_many)
    ]


@dataclass
class Heard:
    choices: dict = field(default_factory=dict)  # text, log-probabilities and finish reason
    sent: float = field(default_factory=time.monotonic, compare=False)
    arrivals: list = field(default_factory=list, compare=False)


def listen(http, body, on_first_event=lambda: None):
    heard = Heard()
    with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line == "data: [DONE]":
                return heard
            if line.startswith("data: "):
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                for choice in event["choices"]:
                    text, scores, _ = heard.choices.get(choice["index"], ("", [], None))
                    scores += (choice["logprobs"] or {}).get("token_logprobs", [])
                    whole = text + choice["text"], scores, choice["finish_reason"]
                    heard.choices[choice["index"]] = whole
                heard.arrivals.append(time.monotonic())
                if len(heard.arrivals) == 1:
                    on_first_event()
    raise httpx.ReadError("the stream ended early")


@contextmanager
def streaming(http, bodies, clients):
    """Sends the bodies round and round until left, and each at least once.

    Yields a list that comes to hold (index of the body, what was heard).
    """
    results, turns, is_over = [], count(), threading.Event()

    def client():
        while (turn := next(turns)) < len(bodies) or not is_over.is_set():
            results.append((turn % len(bodies), listen(http, bodies[turn % len(bodies)])))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield results
        finally:
            is_over.set()
        for each in running:
            each.result()


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
