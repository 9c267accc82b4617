"""Pictures, and small random models that take them, saved by transformers with their processors."""

import base64
import json
import random
from dataclasses import dataclass
from importlib.resources import files
from io import BytesIO

import torch
import transformers
from PIL import Image

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.messages import ChatMessage
from lockstep.engine.chat.prompt import prepare_chat
from lockstep.engine.chat.request import ChatRequest
from lockstep.engine.multimodal.loading import ImageLoader
from lockstep.engine.request import Request, SamplingParams
from support.lines import random_line
from support.models import sentencepiece_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>{% endfor %}"
)
SIGLIP = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 7,
}
VIT = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "depth": 3,
    "num_heads": 2,
    "out_hidden_size": 96,
    "patch_size": 4,
    "num_position_embeddings": 25,
}
SPECIAL_TOKENS = {
    "gemma3": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    "idefics3": {
        "image_token": "<image>",
        "fence_token": "<fake_token_around_image>",
        "global_token": "<global-img>",
    },
    "qwen3_vl": {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
}
VISION_LINES = ["gemma3", "idefics3", "qwen3_vl", "qwen3_5"]


def photograph(name="china", size=None):
    """scikit-learn's two: by danielbuechele and by vultilion on Flickr, under CC BY 2.0."""
    picture = Image.open(BytesIO((files("sklearn") / f"datasets/images/{name}.jpg").read_bytes()))
    return picture.resize(size) if size else picture


def noise(width, height):
    return Image.frombytes("RGB", (width, height), random.Random(0).randbytes(3 * width * height))


def saved(picture, format="PNG", **options):
    picture.save(file := BytesIO(), format, **options)
    return file.getvalue()


def data_url(picture):
    content = picture if isinstance(picture, bytes) else saved(picture)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def question(*parts):
    """A user's message of texts and pictures."""
    return {
        "role": "user",
        "content": [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": data_url(part)}}
            for part in parts
        ],
    }


def request_about(checkpoint, *parts, **settings):
    message = ChatMessage.model_validate(question(*parts))
    loader = ImageLoader(checkpoint.spec.vision.processor, checkpoint.tokenizer)
    chat = ChatRequest(messages=[message], images=loader.load(message.image_urls))
    format = ChatFormat.load(checkpoint.folder, checkpoint.tokenizer, None)
    prompt = prepare_chat(chat, format, compile_grammar=None)
    return Request(prompt.token_ids, SamplingParams(**settings), images=prompt.images)


@dataclass
class Oracle:
    model: torch.nn.Module
    processor: transformers.ProcessorMixin

    def inputs(self, *parts):
        content = [
            {"type": "text", "text": it} if isinstance(it, str) else {"type": "image"}
            for it in parts
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(
            text=text, images=images, add_special_tokens=False, return_tensors="pt"
        )

    @torch.inference_mode()
    def logprobs(self, inputs, reply):
        """Those of the prompt's tokens but the first, and of the reply's."""
        length, extended = inputs["input_ids"].shape[1], {}
        for name, values in inputs.items():
            if values.shape == (1, length):
                more = reply if name == "input_ids" else [name == "attention_mask"] * len(reply)
                values = torch.cat([values, values.new_tensor([more])], dim=1)
            extended[name] = values
        tokens = extended["input_ids"][0]
        return self.model(**extended).logits[0].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def write_vision_line(name, folder, **changes):
    named = SPECIAL_TOKENS.get(name, SPECIAL_TOKENS["qwen3_vl"])
    backend = sentencepiece_tokenizer()
    backend.add_special_tokens(list(named.values()))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )
    wrapper = {"image_token_id": backend.token_to_id(named["image_token"]), "vision_config": SIGLIP}
    if name == "gemma3":
        wrapper = {
            "image_token_index": wrapper.pop("image_token_id"),
            "mm_tokens_per_image": 16,
        } | wrapper
        images = transformers.Gemma3ImageProcessorPil(size={"height": 56, "width": 56})
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
        placeholder = "<start_of_image>"
    elif name == "idefics3":
        sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
        images = transformers.Idefics3ImageProcessorPil(**sizes)
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)
        placeholder = "<image>"
    else:
        wrapper["vision_config"] = (
            VIT | {"deepstack_visual_indexes": [1]} if name == "qwen3_vl" else VIT
        )
        size = {"shortest_edge": 256, "longest_edge": 3000}
        images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
        processor = _QwenProcessor(images, tokenizer)
        placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    processor.chat_template = TEMPLATE.replace("PICTURE", placeholder)
    model = random_line(name, wrapper, **changes)
    random_line(name, wrapper, **changes).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(processor.chat_template)
    (folder / "preprocessor_config.json").write_text(json.dumps(images.to_dict()))
    return Oracle(model, processor)


class _QwenProcessor(transformers.ProcessorMixin):
    """transformers' own, less its video processor, which needs torchvision."""

    return_mm_token_type_ids = True
    image_token = "<|image_pad|>"

    def __init__(self, image_processor, tokenizer):
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        super().__init__(image_processor, tokenizer)

    def replace_image_token(self, *arguments, **named):
        return transformers.Qwen3VLProcessor.replace_image_token(self, *arguments, **named)
