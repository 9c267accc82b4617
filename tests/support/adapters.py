"""LoRA adapters with random factors, saved by PEFT."""

import copy
import warnings

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def write_adapter(model, folder, seed=0, size=0.3, **settings):
    """Returns PEFT's model. `model` is a folder, or a transformers model to copy."""
    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
        adapted = get_peft_model(copy.deepcopy(model), config).eval()
        for name, weight in adapted.named_parameters():
            if "lora_magnitude" in name:
                weight.data *= torch.empty_like(weight).uniform_(0.8, 1.2)
            elif "lora_" in name:
                inputs = 1 if "embedding_A" in name else weight.shape[1]
                weight.data.normal_(0, size**0.5 * inputs**-0.5)
        adapted.save_pretrained(folder)
    return adapted


def logprobs_by(model, tokens):
    """Of each token but the first."""
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return logits.double().log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
