"""Checks a conversation's pictures, and finds their places among the prompt's tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache

from lockstep.engine.errors import RequestError
from lockstep.engine.multimodal.files import count_pixels, decode, is_data_url, read_data_url
from lockstep.engine.multimodal.processors import ImagePlan, ImageProcessor
from lockstep.engine.request import Image
from lockstep.engine.text.tokenizer import Tokenizer

MAX_PIXELS_IN_ALL = 2**29


class LoadedImage(NamedTuple):
    content: bytes
    digest: bytes
    plan: ImagePlan


class LoadedImages(NamedTuple):
    """A conversation's pictures, in order, and the tokens that stand for them."""

    images: Sequence[LoadedImage]
    placeholder: str
    token: int

    def expand(self, prompt: str) -> str:
        """A rendered prompt, with each placeholder replaced by its picture's tokens."""
        first, *others = prompt.split(self.placeholder)
        if len(others) != len(self.images):
            raise RequestError(
                f"the chat template shows {len(others)} of the {len(self.images)} images",
                "messages",
            )
        return first + "".join(
            it.plan.text + text for it, text in zip(self.images, others, strict=True)
        )

    def place(self, tokens: list[int]) -> tuple[Image, ...]:
        placed, end = [], 0
        for content, digest, plan in self.images:
            starts = []
            for _ in range(plan.tiles):
                starts.append(tokens.index(self.token, end))
                end = starts[-1] + plan.rows * plan.columns
            placed.append(Image(content, digest, tuple(starts), plan.rows, plan.columns))
        return tuple(placed)


class ImageLoader:
    """One model's. It decodes each new picture, so that a bad one is refused before any reply."""

    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer) -> None:
        self._processor = processor
        self._token = tokenizer.control_tokens[processor.image_token]
        self._plans: LRUCache[bytes, ImagePlan] = LRUCache(1024)  # a chat resends its pictures
        self._lock = Lock()

    def load(self, sources: Sequence[str | bytes]) -> LoadedImages:
        """A source is a `data:` URL, or a file."""
        contents, pixels, images = [], 0, []
        for number, source in enumerate(sources):
            with naming_image(number):
                contents.append(source if isinstance(source, bytes) else _read(source))
                if (pixels := pixels + count_pixels(contents[-1])) > MAX_PIXELS_IN_ALL:
                    raise RequestError(f"it takes the call past {MAX_PIXELS_IN_ALL} pixels in all")
        for number, content in enumerate(contents):
            with naming_image(number):
                digest = blake2b(content, digest_size=16).digest()
                images.append(LoadedImage(content, digest, self._plan(content, digest)))
        return LoadedImages(images, self._processor.placeholder, self._token)

    def _plan(self, content: bytes, digest: bytes) -> ImagePlan:
        with self._lock:
            plan = self._plans.get(digest)
        plan = plan or self._processor.plan(decode(content).size)
        with self._lock:
            self._plans[digest] = plan
        return plan


@contextmanager
def naming_image(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"messages: image {number + 1}: {error}", "messages") from error


def _read(url: str) -> bytes:
    if not is_data_url(url):
        raise RequestError("give it as a data: URL")
    return read_data_url(url)
