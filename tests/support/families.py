"""Writes a small random checkpoint of each family, in its real layout, from a transformers model.

That model is the oracle. Nothing here comes from Lockstep's loader.
"""

import argparse
import enum
import json
import re
import sys
import types
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import conv2d, normalize, rms_norm
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from support.models import sentencepiece_tokenizer
from support.vocabularies import sentencepiece_model, tiktoken_ranks

HEADS, SIZE, HIDDEN, MLP, LAYERS = 6, 16, 96, 256, 2
SIZES = {
    "vocab_size": 530,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 256,
}


def random_model(name, **settings):
    """Its weights, norms and biases are all random, and all fit in bfloat16."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SIZES | settings)
    config._attn_implementation, config._experts_implementation = "eager", "eager"
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval()
    for key, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data.normal_(1 if key.endswith("weight") else 0, 0.2)
        else:
            weight.data.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
        weight.data = weight.data.bfloat16().float()
    return model


def logits_of(model, **inputs):
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False, **inputs).logits[0]


def fuse(state, name, parts, join=torch.cat):
    for layer in range(LAYERS):
        for kind in ("weight", "bias"):
            keys = [f"model.layers.{layer}.{part}.{kind}" for part in parts]
            if keys[0] in state:
                state[f"model.layers.{layer}.{name}.{kind}"] = join(
                    [state.pop(key) for key in keys]
                )


def in_groups(groups):
    return lambda parts: torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(
        0, 1
    )


def renamed(state, names):
    pattern = re.compile("|".join(map(re.escape, names)))
    return {pattern.sub(lambda match: names[match[0]], key): value for key, value in state.items()}


def narrowed(state):
    return {
        key: value.detach().bfloat16().clone(memory_format=torch.contiguous_format)
        for key, value in state.items()
    }


def write(folder, config, state, files, pickled_shards=0):
    (folder / "config.json").write_text(json.dumps(config))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    state = narrowed(state)
    if not pickled_shards:
        save_file(state, folder / "model.safetensors")
    elif pickled_shards == 1:
        torch.save(state, folder / "pytorch_model.bin")
    else:
        names = [
            f"pytorch_model-{n + 1:05}-of-{pickled_shards:05}.bin" for n in range(pickled_shards)
        ]
        homes = {key: names[n % pickled_shards] for n, key in enumerate(state)}
        for name in names:
            torch.save({key: state[key] for key in state if homes[key] == name}, folder / name)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))


def filled(sentencepiece, size):
    """A serialised model with more pieces, which no text uses. Protobuf appends repeated fields."""
    unused = b"\n\x0b\n\x07<%05x>\x18\x05"  # a piece of seven bytes, of the type UNUSED
    return sentencepiece + b"".join(unused % n for n in range(size - 360))


def native(name, markers=(), **settings):
    def writer(folder):
        model, tokenizer = random_model(name, **settings), sentencepiece_tokenizer()
        model.bfloat16().save_pretrained(folder)
        tokenizer.add_special_tokens(list(markers))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
        return logits_of(random_model(name, **settings))

    return writer


QKV = [f"self_attn.{letter}_proj" for letter in "qkv"]
CHATML = ("<|im_start|>", "<|im_end|>")


def internlm(folder):
    model = random_model("Llama", attention_bias=True, rope_theta=500.0)
    config = SIZES | {
        "model_type": "internlm",
        "bias": True,
        "rotary": {"base": 500, "type": "dynamic"},
    }
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    files = {"tokenizer.model": sentencepiece_model(("<eoh>", "<eoa>"), first_space=False)}
    write(folder, config, model.state_dict() | stale, files, pickled_shards=3)
    return logits_of(model)


def internlm2(folder):
    settings = {"num_key_value_heads": 2, "rope_theta": 1e6}
    state = (model := random_model("Llama", **settings)).state_dict()
    fuse(state, "attention.wqkv", QKV, in_groups(2))
    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }
    added = {3 + n: {"content": marker, "special": True} for n, marker in enumerate(CHATML)}
    files = {
        "tokenizer.model": sentencepiece_model(("[UNUSED_1]", "[UNUSED_2]"), first_space=False),
        "tokenizer_config.json": json.dumps({"added_tokens_decoder": added}).encode(),
    }
    write(
        folder,
        SIZES | settings | {"model_type": "internlm2", "bias": False},
        renamed(state, names),
        files,
    )
    return logits_of(model)


def baichuan(version, is_13b):
    def writer(folder):
        vocabulary = {"vocab_size": 640 if version == 1 else 125_696}
        state = (model := random_model("Llama", **vocabulary)).state_dict()
        fuse(state, "self_attn.W_pack", QKV)
        config = SIZES | vocabulary | {"model_type": "baichuan"}
        if is_13b:
            config["model_max_length"] = config.pop("max_position_embeddings")
        pieces = sentencepiece_model(("<reserved_106>", "<reserved_107>"), first_space=False)
        files = {
            "tokenizer.model": filled(pieces, vocabulary["vocab_size"]) if version == 2 else pieces,
            "generation_config.json": b'{"user_token_id": 3, "assistant_token_id": 4}',
        }
        write(folder, config, state, files, pickled_shards=1)
        if version == 2:
            model.lm_head.weight.data = normalize(model.lm_head.weight.data)

        def with_alibi(tokens):
            ones = torch.ones(1, len(tokens))
            alibi = build_alibi_tensor(ones, HEADS, torch.float32)[None]
            mask = alibi + torch.full((len(tokens),) * 2, -torch.inf).triu(1)
            return logits_of(model, attention_mask=mask, position_ids=0 * ones.long())(tokens)

        return with_alibi if is_13b else logits_of(model)

    return writer


def chatglm(version):
    def writer(folder):
        rope = (
            {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
            if version == 2
            else {"rope_type": "default", "rope_theta": 4e4}
        )
        settings = {
            "num_key_value_heads": 2,
            "head_dim": SIZE,
            "rms_norm_eps": 1e-5,
            "pad_token_id": 0,
            "eos_token_id": 2,
        }
        model = random_model(
            "Glm", rope_parameters=rope | {"partial_rotary_factor": 0.5}, **settings
        )
        fuse(state := model.state_dict(), "self_attention.query_key_value", QKV)
        names = {
            "model.embed_tokens": "transformer.embedding.word_embeddings",
            "model.norm": "transformer.encoder.final_layernorm",
            "lm_head": "transformer.output_layer",
            "model.layers": "transformer.encoder.layers",
            "self_attn.o_proj": "self_attention.dense",
            "gate_up_proj": "dense_h_to_4h",
            "down_proj": "dense_4h_to_h",
        }
        config = {
            "model_type": "chatglm",
            "padded_vocab_size": SIZES["vocab_size"],
            "hidden_size": HIDDEN,
            "ffn_hidden_size": MLP,
            "num_layers": LAYERS,
            "num_attention_heads": HEADS,
            "kv_channels": SIZE,
            "multi_query_attention": True,
            "multi_query_group_num": 2,
            "add_qkv_bias": True,
            "seq_length": 256,
            "rope_ratio": 4,
        }
        source = b"raise SystemExit('never run')  # " + b"<|user|>" * (version == 3)
        files = {"tokenizer.model": sentencepiece_model(), "tokenization_chatglm.py": source}
        write(folder, config, renamed(state, names), files)
        return logits_of(model)

    return writer


def qwen(folder):
    state = (model := random_model("Qwen2", num_key_value_heads=HEADS)).state_dict()
    fuse(state, "attn.c_attn", QKV)
    names = {
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
        "model.layers": "transformer.h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn.o_proj": "attn.c_proj",
        "gate_proj": "w2",
        "up_proj": "w1",
        "down_proj": "c_proj",
    }
    config = SIZES | {
        "model_type": "qwen",
        "intermediate_size": 2 * MLP,
        "kv_channels": SIZE,
        "seq_length": 256,
    }
    write(folder, config, renamed(state, names), {"qwen.tiktoken": tiktoken_ranks()})
    return logits_of(model)


def yuan_model():
    """The oracle, and its weights under Hugging Face's names."""
    model = random_model("Llama", tie_word_embeddings=True, num_attention_heads=8)
    state = renamed(model.state_dict(), {"gate_proj": "up_proj", "up_proj": "gate_proj"})
    del state["lm_head.weight"]
    for number, layer in enumerate(model.model.layers):
        gate = {
            "conv1.weight": torch.randn(HIDDEN // 2, HIDDEN, 2, 1) / 12,
            "conv1.bias": torch.randn(HIDDEN // 2),
            "conv2.weight": torch.randn(HIDDEN, HIDDEN // 2, 2, 1) / 12,
            "conv2.bias": torch.randn(HIDDEN),
            "output_layernorm.weight": 1 + torch.randn(HIDDEN) / 5,
        }
        gate = {key: value.bfloat16().float() for key, value in gate.items()}

        def filtered(_, inputs, gate=gate):
            (x,) = inputs
            image = x.transpose(1, 2)[..., None]
            for name in ("conv1", "conv2"):
                image = conv2d(image, gate[f"{name}.weight"], gate[f"{name}.bias"], padding=(1, 0))[
                    :, :, :-1
                ]
            return rms_norm(
                image[..., 0].transpose(1, 2) + x, [HIDDEN], gate["output_layernorm.weight"], 1e-6
            )

        layer.self_attn.q_proj.register_forward_pre_hook(filtered)
        layer.self_attn.k_proj.register_forward_pre_hook(filtered)
        prefix = f"model.layers.{number}.self_attn"
        keys = [f"{prefix}.{letter}_proj.weight" for letter in "qk"]
        state |= zip(keys, in_groups(8)([state[key] for key in keys]).chunk(2), strict=True)
        state |= {f"{prefix}.lf_gate.{key}": value for key, value in gate.items()}
    return model, state


YUAN_FILES = {"tokenizer_config.json": b'{"add_bos_token": true, "add_eos_token": true}'}


def yuan_tokenizer():
    return YUAN_FILES | {"tokenizer.model": sentencepiece_model(("<eod>", "<sep>", "<pad>", "<n>"))}


def yuan(folder):
    model, state = yuan_model()
    config = SIZES | {"model_type": "yuan", "num_attention_heads": 8, "tie_word_embeddings": True}
    write(folder, config, state, yuan_tokenizer(), pickled_shards=1)
    return logits_of(model)


def megatron(ranks, stages):
    def writer(folder):
        model, state = yuan_model()
        fuse(state, "self_attention.get_query_key", QKV[:2])
        fuse(state, "mlp.dense_h_to_4h", ["mlp.up_proj", "mlp.gate_proj"], in_groups(ranks))
        names = {
            "model.norm": "final_layernorm",
            "model.layers": "layers",
            "self_attn.v_proj": "self_attention.get_value",
            "self_attn.o_proj": "self_attention.dense",
            "self_attn.lf_gate": "self_attention.lf_gate",
            "down_proj": "dense_4h_to_h",
        }
        state = narrowed(renamed(state, names))
        embedding = state.pop("model.embed_tokens.weight")
        axes = {
            "get_query_key": 0,
            "get_value": 0,
            "dense_h_to_4h": 0,
            "dense": 1,
            "dense_4h_to_h": 1,
        }

        enums = types.ModuleType("megatron_enums")
        enums.ModelType = enum.Enum("ModelType", "encoder_or_decoder", module=enums.__name__)
        arguments = argparse.Namespace(
            num_layers=LAYERS,
            hidden_size=HIDDEN,
            num_attention_heads=8,
            kv_channels=HIDDEN // 8,
            ffn_hidden_size=MLP,
            max_position_embeddings=256,
            padded_vocab_size=len(embedding),
            layernorm_epsilon=0.5,
            use_lf_gate=True,
            swiglu=True,
            params_dtype=torch.bfloat16,
            model_type=enums.ModelType.encoder_or_decoder,
        )
        for stage, rank in np.ndindex(stages, ranks):
            encoder = {}
            for key, value in state.items():
                layer = int(key.split(".")[1]) if key.startswith("layers") else LAYERS - 1
                if stages == 1 or layer == stage:
                    axis = axes.get(key.split(".")[-2])
                    local = key if stages == 1 else re.sub(r"^layers\.\d+", "layers.0", key)
                    encoder[local] = (
                        value if axis is None else value.chunk(ranks, axis)[rank].clone()
                    )
            words = {"weight": embedding.chunk(ranks)[rank].clone()}
            part = {"language_model": {"encoder": encoder}}
            if stage == 0:
                part["language_model"]["embedding"] = {"word_embeddings": words}
            else:
                part["word_embeddings_for_head"] = words
            place = folder / "iter_0000007" / (f"mp_rank_{rank:02}" + f"_{stage:03}" * (stages > 1))
            place.mkdir(parents=True)
            content = {"args": arguments, "model": part, "rng_state": [np.random.get_state()]}
            with mock.patch.dict(sys.modules, megatron_enums=enums):
                torch.save(content, place / "model_optim_rng.pt")
        for name, content in (
            yuan_tokenizer() | {"latest_checkpointed_iteration.txt": b"7\r\n"}
        ).items():
            (folder / name).write_bytes(content)
        return logits_of(model)

    return writer


def write_as_meta(folder, model, shards, embedding_axis, **params):
    config = model.config
    names = {
        "model.embed_tokens": "tok_embeddings",
        "model.norm": "norm",
        "lm_head": "output",
        "model.layers": "layers",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }
    state = narrowed(renamed(model.state_dict(), names))
    pieces = {}
    for key, value in state.items():
        kind = key.split(".")[-2]
        if kind in ("wq", "wk"):  # Meta's rope pairs neighbouring channels
            value = value.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        axis = {"wo": 1, "w2": 1, "tok_embeddings": embedding_axis}.get(kind, 0)
        pieces[key] = [value] * shards if value.dim() == 1 else value.chunk(shards, axis)
    for shard in range(shards):
        tensors = {key: each[shard].clone() for key, each in pieces.items()}
        torch.save(tensors | {"rope.freqs": torch.ones(8)}, folder / f"consolidated.{shard:02}.pth")
    params |= {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
    }
    (folder / "params.json").write_text(json.dumps(params))


def meta_llama_2(folder):
    model = random_model("Llama", vocab_size=360)
    write_as_meta(folder, model, shards=2, embedding_axis=1, vocab_size=-1, multiple_of=256)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return logits_of(model)


def meta_llama_3(folder):
    rope = {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    model = random_model(
        "Llama",
        intermediate_size=352,
        num_key_value_heads=2,
        rope_parameters=rope,
        max_position_embeddings=2**17,
    )
    params = {"vocab_size": 530, "multiple_of": 32, "ffn_dim_multiplier": 1.3, "rope_theta": 5e5}
    write_as_meta(folder, model, shards=2, embedding_axis=0, use_scaled_rope=True, **params)
    (folder / "tokenizer.model").write_bytes(tiktoken_ranks())
    return logits_of(model)


GROUPED = {"num_key_value_heads": 2}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
WRITERS = {
    "llama": native("Llama", **GROUPED),
    "codellama": native("Llama", vocab_size=1_016, rope_theta=1e6),
    "yi": native("Llama", CHATML, rope_theta=5e6, **GROUPED),
    "deepseek": native(
        "Llama",
        ["<|EOT|>"],
        rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e5},
    ),
    "mistral": native("Mistral", sliding_window=20, **GROUPED),
    "mixtral": native("Mixtral", num_local_experts=5, **GROUPED),
    "gemma": native(
        "Gemma", ["<start_of_turn>", "<end_of_turn>"], head_dim=32, num_key_value_heads=1
    ),
    "qwen": qwen,
    "qwen2": native("Qwen2", CHATML, rope_parameters=YARN, **GROUPED),
    "qwen3": native("Qwen3", CHATML, head_dim=24, tie_word_embeddings=True, **GROUPED),
    "falcon-7b": native("Falcon", hidden_size=71 * 4, num_attention_heads=71),
    "falcon-40b": native("Falcon", new_decoder_architecture=True, num_kv_heads=2),
    "internlm": internlm,
    "internlm2": internlm2,
    "baichuan-7b": baichuan(1, is_13b=False),
    "baichuan2-13b": baichuan(2, is_13b=True),
    "chatglm2": chatglm(2),
    "chatglm3": chatglm(3),
    "yuan": yuan,
    "yuan-megatron-1x1": megatron(ranks=1, stages=1),
    "yuan-megatron-2x2": megatron(ranks=2, stages=2),
    "meta-llama-2": meta_llama_2,
    "meta-llama-3": meta_llama_3,
}
