"""Teaches a small model to answer briefly, with TRL's GRPO, and Lockstep for the rollouts.

pip install trl
lockstep serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-weight-updates &
python grpo.py
"""

import argparse
import tempfile

import requests
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from lockstep import WeightSender

QUESTIONS = ["What is the capital of France?", "Name a fruit.", "Is ice cold?", "What is 2 + 2?"]


class Rollouts:
    """A `rollout_func`: gives the server the trainer's weights, and has it answer the prompts."""

    def __init__(self, url: str) -> None:
        self._url, self._sender = url, WeightSender(url)

    def __call__(self, prompts: list[list[dict]], trainer: GRPOTrainer) -> dict[str, list]:
        version = self._sender.send(trainer.model.named_parameters())
        template = trainer.processing_class.apply_chat_template
        prompt_ids = template(prompts, add_generation_prompt=True, return_dict=False)
        # TRL lists a prompt once for each of its replies, and each repeat gets its own reply.
        choices = self._complete(
            version,
            prompt=prompt_ids,
            max_tokens=trainer.args.max_completion_length,
            temperature=trainer.args.temperature,
            seed=trainer.state.global_step,
            logprobs=0,
        )
        completion_ids = [choice["token_ids"] for choice in choices]
        logprobs = [choice["logprobs"]["token_logprobs"] for choice in choices]

        # Sampled a token at a time, and now scored in one pass: the floats are the same.
        for prompt, reply, sampled in zip(prompt_ids, completion_ids, logprobs, strict=True):
            (scored,) = self._complete(
                version, prompt=prompt + reply, max_tokens=0, prompt_logprobs=0
            )
            entries = zip(scored["prompt_logprobs"][len(prompt) :], reply, strict=True)
            assert sampled == [entry[str(token)]["logprob"] for entry, token in entries]
        count = sum(map(len, logprobs))
        print(f"Weights {version}: {count} sampled and rescored log-probabilities are bit-equal")
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}

    def _complete(self, version: str, **body: object) -> list[dict]:
        answer = requests.post(
            f"{self._url}/v1/completions", json=body | {"return_token_ids": True}
        )
        answer.raise_for_status()
        assert answer.json()["weight_version"] == version
        return answer.json()["choices"]


def brevity(completions: list[list[dict]], **_: object) -> list[float]:
    return [-len(messages[0]["content"]) / 100 for messages in completions]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--save", metavar="FOLDER", help="where to leave the trained model")
    options = parser.parse_args()

    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with tempfile.TemporaryDirectory() as scratch:
        settings = GRPOConfig(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=16,
            learning_rate=2e-5,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            options.model,
            brevity,
            settings,
            Dataset.from_dict({"prompt": prompts}),
            rollout_func=Rollouts(options.url),
        )
        trainer.train()
    if options.save:
        trainer.save_model(options.save)


if __name__ == "__main__":
    main()
