"""The real model, and tiny ones with random weights."""

import json
import re
import shutil

import tokenizers
import torch
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import Split
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.tokenizer import Tokenizer

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY_SETTINGS = {
    "hidden_size": 120,
    "intermediate_size": 203,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
}

TINY_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('only user and assistant may speak') }}{% endif %}"
    "{% endfor %}"
)

CORPUS = [
    "The old bridge is made of stone, and the new bridge is made of steel.",
    "def walk(path):\n    for step in path:\n        yield step\n",
    "Here is how to make tea: boil the water, warm the pot, and wait for four minutes.",
    "[INST] What is on the other side of the river? [/INST] A road that leads to the sea.",
]


def sentencepiece_tokenizer():
    """Built like Llama 2's: a first space, byte fallback, and a beginning-of-text token."""
    learner = tokenizers.Tokenizer(models.BPE())
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    learner.normalizer, learner.pre_tokenizer = spaces, Split("▁", "merged_with_next")
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]

    controls = ["<unk>", "<s>", "</s>"]
    pieces = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(learnt["vocab"])]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.add_special_tokens(controls)
    tokenizer.normalizer = spaces
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def write_tiny_llama(folder, dtype=torch.bfloat16, shard_size="1GB", **overrides):
    """Its sizes divide by no tile, panel or number of ranks. Its vocabulary is padded."""
    tokenizer = sentencepiece_tokenizer()
    settings = TINY_SETTINGS | {"vocab_size": tokenizer.get_vocab_size() + 11}
    if (lacking := overrides.get("vocab_size", 0) - settings["vocab_size"]) > 1000:
        tokenizer.add_tokens([f"<unused{n}>" for n in range(lacking)])  # too many to be padding
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**settings | overrides))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TINY_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder


def write_stand_in(real_model, folder):
    """A tiny Llama that takes the real model's requests. Its likeliest tokens are plain words."""
    for name in "tokenizer", "tokenizer_config", "special_tokens_map":
        shutil.copyfile(real_model / f"{name}.json", folder / f"{name}.json")
    vocabulary = library_tokenizer_in(folder).get_vocab()
    sizes = {"vocab_size": len(vocabulary), "hidden_size": 72, "max_position_embeddings": 8192}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**TINY_SETTINGS | sizes))
    others = [token for piece, token in vocabulary.items() if not re.fullmatch("Ġ?[a-z]+", piece)]
    model.lm_head.weight.data[others] *= 0.1
    model.bfloat16().save_pretrained(folder)
    return folder


def trained_copy(source, folder, change=dict, seed=0):
    """A checkpoint as a step of training would leave it, after any `change` to its tensors."""
    shutil.copytree(source, folder)
    draws, tensors = torch.Generator().manual_seed(seed), load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensors[name] = (tensor * (0.8 + 0.4 * torch.rand(tensor.shape, generator=draws))).to(
            tensor.dtype
        )
    save_file(change(tensors), folder / "model.safetensors")
    return folder


def tokenizer_in(folder):
    return Tokenizer.load(folder / "tokenizer.json", Conventions())


def library_tokenizer_in(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle_logprobs(folder, tokens, dtype=torch.float32):
    """transformers' log-probabilities, `[tokens, vocabulary]`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)
