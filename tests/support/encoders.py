"""Small random models that embed or score, saved by sentence-transformers."""

import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from support.models import CORPUS, sentencepiece_tokenizer

SIZES = {
    "vocab_size": 450,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 202,
}
SETTINGS = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1, "pad_token_id": 1},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 12, "pad_token_id": 0},
}
PAIR_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)


def _tokenizer(kind):
    if kind == "qwen3":
        backend = sentencepiece_tokenizer()
        backend.add_tokens(["yes", "no"])
        backend.post_processor = processors.TemplateProcessing(
            "$A </s>", "$A $B </s>", special_tokens=[("</s>", 2)]
        )
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<unk>")
    words = sorted(set(" ".join(CORPUS).lower().split()))
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *words]
    backend = tokenizers.Tokenizer(models.WordPiece({it: at for at, it in enumerate(pieces)}))
    backend.add_special_tokens(pieces[:4])
    backend.normalizer, backend.decoder = normalizers.Lowercase(), decoders.WordPiece()
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    is_bert = kind == "bert"
    ends = ("[SEP]", 2), ("[CLS]", 0)
    backend.post_processor = (
        processors.BertProcessing if is_bert else processors.RobertaProcessing
    )(*ends)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * is_bert]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", model_input_names=inputs, model_max_length=200
    )


def write_base(kind, folder, make=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    model = make.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | SETTINGS[kind] | changes)
    )
    for name, weight in model.state_dict().items():
        if weight.dim() > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.normal_(float(name.endswith("weight")), 0.2)
    model.save_pretrained(folder)
    _tokenizer(kind).save_pretrained(folder)
    return str(folder)


def write_embedder(kind, folder, mode="mean", dense=0, normalises=True, template=None, **settings):
    """Returns the oracle."""
    base = write_base(kind, folder / "base")
    if template:
        (folder / "base/chat_template.jinja").write_text(template)
    modules = [Transformer(base), pooling := Pooling(72, mode)]
    modules += [Dense(pooling.get_embedding_dimension(), dense)] if dense else []
    SentenceTransformer(modules=modules + [Normalize()] * normalises, **settings).save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder))


def write_reranker(kind, folder, is_causal=False):
    if is_causal:
        base = write_base(kind, folder / "base", transformers.AutoModelForCausalLM)
        (folder / "base/chat_template.jinja").write_text(PAIR_TEMPLATE)
    else:
        make = transformers.AutoModelForSequenceClassification
        base = write_base(kind, folder / "base", make, num_labels=1)
    CrossEncoder(base).save(str(folder), create_model_card=False)
    return CrossEncoder(str(folder))
