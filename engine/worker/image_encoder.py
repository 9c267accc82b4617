"""Gives requests their images' features before they queue, a little between each two steps."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from operator import attrgetter
from weakref import WeakValueDictionary

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from lockstep.engine.devices.device import Device
from lockstep.engine.errors import GenerationError
from lockstep.engine.model.vision_tower import VisionTower
from lockstep.engine.multimodal.files import decode
from lockstep.engine.request import Image, Request

_SLICE_S = 0.03  # of work between two steps, unless one chunk of the tower takes longer
_POLL_S = 0.001
_CACHE_BYTES = 512 * 2**20

_Job = Generator[bool, None, list[Request]]  # yields whether it could go on at once


class ImageEncoder:
    """A queue of requests, and a cache of features: `[tiles, projectors, tokens, width]`.

    `advance` runs on the device's thread, while the engine's thread, which calls the rest, waits.
    """

    def __init__(self, tower: VisionTower, device: Device) -> None:
        self._tower, self._device = tower, device
        self._queue: dict[str, Request] = {}
        self._held: dict[str, dict[bytes, Tensor]] = {}  # lest a request's last evict its first
        self._last_turns: dict[str, float] = {}  # by key name
        self._job: tuple[Request, _Job] | None = None
        self._alive = WeakValueDictionary[bytes, Tensor]()  # in requests, or in the cache
        self._recent: LRUCache[bytes, Tensor] = LRUCache(_CACHE_BYTES, attrgetter("nbytes"))
        self._decoder = ThreadPoolExecutor(1, "lockstep-image")

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[str]:
        return iter(self._queue)

    @property
    def requests(self) -> list[Request]:
        return list(self._queue.values())

    @property
    def current(self) -> str | None:
        """The id of the request that it is working on."""
        return self._job[0].id if self._job else None

    def with_features(self, request: Request) -> Request | None:
        """The request, ready to run, if all its images have been encoded. Or else it is queued."""
        features = [self._alive.get(image.digest) for image in request.images]
        if any(each is None for each in features):
            self._queue[request.id] = request
            return None
        self._queue.pop(request.id, None)
        self._held.pop(request.id, None)
        for image in request.images:
            self._recent.get(image.digest)  # which counts as a use
        images = tuple(image._replace(content=b"") for image in request.images)
        return replace(request, images=images, image_features=tuple(features))

    def remove(self, request_id: str) -> None:
        self._queue.pop(request_id, None)
        self._held.pop(request_id, None)
        if self.current == request_id:
            self._job = None

    def forget_features(self) -> None:
        """For when the tower has changed."""
        self._job = None
        for features in self._held, self._alive, self._recent:
            features.clear()

    def begin(self) -> str:
        """Turns to one picture of the most urgent request, and gives its id. Keys take turns."""
        request = min(
            self._queue.values(),
            key=lambda each: (each.params.priority, self._last_turns.get(each.key_name, 0)),
        )
        self._last_turns[request.key_name] = time.monotonic()
        self._job = request, self._encode_next(request)
        return request.id

    @torch.inference_mode()
    def advance(self) -> list[Request]:
        """Works for a moment. Returns the requests that have become ready."""
        assert self._job
        deadline = time.monotonic() + _SLICE_S
        try:
            while next(self._job[1]) and time.monotonic() < deadline:
                self._device.fence()()
        except StopIteration as ended:
            self._job = None
            ready: list[Request] = ended.value
            return ready
        return []

    def _encode_next(self, request: Request) -> _Job:
        held = self._held.setdefault(request.id, {})
        for image in request.images:
            if (features := self._alive.get(image.digest)) is not None:
                held[image.digest] = features
        if missing := next((each for each in request.images if each.digest not in held), None):
            features = yield from self._encode(missing)
            held[missing.digest] = self._alive[missing.digest] = features
            if features.nbytes <= _CACHE_BYTES:
                self._recent[missing.digest] = features
        return list(filter(None, map(self.with_features, list(self._queue.values()))))

    def _encode(self, image: Image) -> Generator[bool, None, Tensor]:
        cut = self._tower.spec.processor.tiles
        decoding = self._decoder.submit(lambda: list(map(np.asarray, cut(decode(image.content)))))
        while not wait([decoding], _POLL_S).done:
            yield False
        tiles = []
        for pixels in decoding.result():
            tiles.append((yield from self._tower.encode(pixels)).cpu())
        features = torch.stack(tiles)
        if (len(features), features.shape[2]) != (len(image.starts), image.rows * image.columns):
            raise GenerationError("an image does not have the tokens that the prompt gives it")
        return features
