"""vLLM's engine as a benchmark's worker, with no HTTP. It runs in vLLM's own environment."""

import runpy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

driver = runpy.run_path(str(Path(__file__).with_name("driver.py")))
_jobs = count()


@contextmanager
def _start(settings: dict[str, Any]) -> Iterator[Callable[[Any], Any]]:
    llm = LLM(
        settings["model"],
        dtype=settings["dtype"],
        load_format="dummy",
        tensor_parallel_size=settings["tensor_parallel_size"],
        max_num_seqs=settings["max_num_seqs"],
        max_model_len=-1,  # the model's own, or as much as fits
    )
    yield partial(_run, llm.llm_engine)


def _run(engine: Any, job: list[dict[str, Any]]) -> Any:
    name = next(_jobs)

    def submit(due: list[int]) -> None:
        for number in due:
            request, regex = job[number], job[number]["regex"]
            params = SamplingParams(
                max_tokens=request["max_tokens"],
                temperature=request["temperature"],
                top_p=request["top_p"],
                structured_outputs=regex and StructuredOutputsParams(regex=regex),
                ignore_eos=not regex,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            engine.add_request(f"{number}/{name}", {"prompt_token_ids": request["prompt"]}, params)

    def wait() -> list[tuple[int, int, bool]]:
        return [
            (int(each.request_id.partition("/")[0]), len(each.outputs[0].token_ids), each.finished)
            for each in engine.step()
        ]

    return driver["drive"](job, submit, wait)


if __name__ == "__main__":
    driver["converse"](_start)
