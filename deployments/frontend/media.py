"""Gets a conversation's pictures: from their `data:` URLs, or from hosts that are allowed."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from yarl import URL

from lockstep.deployments.config import ModelConfig
from lockstep.engine.errors import RequestError
from lockstep.engine.multimodal.files import is_data_url, require_few_bytes
from lockstep.engine.multimodal.loading import ImageLoader, LoadedImages, naming_image

MAX_FETCHED_BYTES = 64 * 2**20  # for one call

_TIMEOUT_S = 30  # for all of a call's
_MOST_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
# Its own threads: a crowd of pictures must not hold up tokenising, nor all be in memory at once.
_DECODERS = ThreadPoolExecutor(2, "lockstep-images")


async def load_images(urls: list[str], loader: ImageLoader, config: ModelConfig) -> LoadedImages:
    if len(urls) > config.max_images:
        raise RequestError(
            f"messages: there are {len(urls)} images, over the limit of {config.max_images}",
            "messages",
        )
    sources, fetched_bytes = list[str | bytes](), 0
    deadline = asyncio.get_running_loop().time() + _TIMEOUT_S
    for number, url in enumerate(urls):
        with naming_image(number):
            if is_data_url(url):
                sources.append(url)
                continue
            sources.append(await _fetch(url, config.allowed_media_domains, deadline))
            if (fetched_bytes := fetched_bytes + len(sources[-1])) > MAX_FETCHED_BYTES:
                raise RequestError(f"it takes the call past {MAX_FETCHED_BYTES} fetched bytes")
    return await asyncio.wrap_future(_DECODERS.submit(loader.load, sources))


async def _fetch(address: str, allowed: Collection[str], deadline: float) -> bytes:
    try:
        url = _allowed(URL(address), allowed)
        async with asyncio.timeout_at(deadline), aiohttp.ClientSession() as session:
            for _ in range(1 + _MOST_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS:
                        return await _read(response)
                    url = _allowed(url.join(URL(response.headers.get("location", ""))), allowed)
    except TimeoutError:
        raise RequestError(f"it did not arrive within {_TIMEOUT_S} s") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise RequestError(f"it could not be fetched: {str(error)[:200]}") from error
    raise RequestError(f"its URL redirects over {_MOST_REDIRECTS} times")


def _allowed(url: URL, allowed: Collection[str]) -> URL:
    """The check and the request go by one reading of the URL."""
    if url.scheme not in ("http", "https"):
        raise RequestError("its URL must begin with data:, http: or https:")
    if (host := (url.raw_host or "").removesuffix(".")) not in allowed:
        raise RequestError(
            f"the host {host[:200]!r} is not in --allowed-media-domains: send a data: URL"
        )
    return url


async def _read(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise RequestError(f"its host answered {response.status}")
    require_few_bytes(response.content_length or 0)
    content = bytearray()
    async for piece in response.content.iter_any():
        content += piece
        require_few_bytes(len(content))
    return bytes(content)
