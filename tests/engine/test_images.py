"""Pictures in prompts, against transformers' processors and models."""

import random
from base64 import b64encode, encodebytes, urlsafe_b64encode
from dataclasses import replace
from urllib.parse import quote

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image

from lockstep.engine.checkpoint.locate import locate
from lockstep.engine.checkpoint.metadata import Checkpoint, ModelOptions
from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.multimodal import files
from lockstep.engine.multimodal.processors import Idefics3Processor, QwenProcessor
from lockstep.engine.worker.image_encoder import ImageEncoder
from support.engines import driving, ids, request
from support.models import edit_json
from support.pictures import (
    VISION_LINES,
    Oracle,
    photograph,
    request_about,
    saved,
    write_vision_line,
)

WIDE, TALL = photograph("china", (90, 40)), photograph("flower", (30, 70))
PARTS = "The old ", WIDE, " and the new", TALL, " are made of"
SCORED = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 0}


@pytest.fixture(scope="module", params=VISION_LINES)
def line(request, tmp_path_factory):
    oracle = write_vision_line(request.param, folder := tmp_path_factory.mktemp("vision"))
    return Checkpoint.open(folder), oracle


def errors(oracle, parts, asked, output):
    inputs = oracle.inputs(*parts)
    assert inputs["input_ids"].tolist() == [asked.prompt]
    assert output.error is None
    ours = torch.tensor([token.logprob for token in output.prompt_tokens + output.tokens])
    return (ours - oracle.logprobs(inputs, ids(output))[-len(ours) :]).abs()


def test_matches_transformers_and_is_the_same_in_any_chunks_on_three_ranks(line):
    checkpoint, oracle = line
    asked, outputs = request_about(checkpoint, *PARTS, prompt_logprobs=0, **SCORED), []
    divided = {"tensor_parallel_size": 3, "kernels": "portable", "max_num_batched_tokens": 7}
    for settings in {}, {"kernels": "reference"}, divided:
        with driving(checkpoint.folder, **settings) as driver:
            outputs += driver.run(asked)
        assert errors(oracle, PARTS, asked, outputs[-1]).max() < 2e-4
    assert outputs[2] == outputs[0]
    with driving(checkpoint.folder, tensor_parallel_size=2, pipeline_parallel_size=2) as driver:
        assert driver.run(asked) == outputs[:1]


def test_neighbours_prefix_hits_preemption_drafts_and_resuming_change_no_bit(line):
    checkpoint, _ = line
    other = WIDE.transpose(Image.Transpose.FLIP_LEFT_RIGHT)  # which has the same token ids
    prompts = [PARTS, (PARTS[0], other, *PARTS[2:]), PARTS[:2], (*PARTS[:3], WIDE), PARTS]
    asked = [request_about(checkpoint, *parts, **SCORED | {"max_tokens": 40}) for parts in prompts]
    asked.append(
        replace(asked[0], params=asked[0].params.model_copy(update={"beam_width": 2}), id="a")
    )
    asked.append(replace(asked[1], params=asked[-1].params, id="b"))
    with driving(checkpoint.folder, enable_prefix_caching=False) as driver:
        alone = [driver.run(each)[0].tokens for each in asked]
    assert asked[0].prompt == asked[1].prompt and alone[0] != alone[1]

    room = len(asked[0].prompt) * 2 + 32
    crowded = {"kv_cache_tokens": room, "max_num_batched_tokens": 24, "prompt_lookup": True}
    with driving(checkpoint.folder, **crowded) as driver:
        text = request([5, 6] * 10, max_tokens=30, ignore_eos=True)
        assert [output.tokens for output in driver.run(*asked, text)[:-1]] == alone
        driver.run(asked[0])
        (again,) = driver.run(asked[0])
        assert again.tokens == alone[0] and again.cached_tokens > asked[0].images[0].starts[0]
        begun = replace(asked[1], generated=[token.id for token in alone[1][:5]])
        assert driver.run(begun)[0].tokens == alone[1][5:]


@pytest.mark.parametrize(("priority", "key_name"), [(-1, ""), (0, "another")])
def test_an_urgent_call_or_another_key_s_waits_for_one_picture_only(line, priority, key_name):
    checkpoint, _ = line
    many = request_about(checkpoint, WIDE, WIDE.rotate(9), WIDE.rotate(20))
    one = replace(request_about(checkpoint, TALL, priority=priority), key_name=key_name)
    with driving(checkpoint.folder) as driver:
        tower, device = driver.engine._images._tower, driver.engine.executor.runner.device
        encoder, ready = ImageEncoder(tower, device), []
        encoder.with_features(many)
        encoder.begin()
        encoder.with_features(one)
        while encoder:
            if not encoder.current:
                encoder.begin()
            ready += encoder.advance()
    assert [each.id for each in ready] == [one.id, many.id]


def test_a_picture_that_the_engine_cannot_encode_fails_alone(line):
    checkpoint, _ = line
    good = request_about(checkpoint, WIDE, **SCORED)
    (image,) = good.images
    bad = [
        replace(good, images=(image._replace(digest=b"a", content=b"nothing"),), id="a"),
        replace(good, images=(image._replace(digest=b"b", rows=1, columns=1),), id="b"),
    ]
    with driving(checkpoint.folder) as driver:
        first, second, third = driver.run(*bad, good)
    assert "not a PNG" in str(first.error) and "does not have the tokens" in str(second.error)
    assert len(third.tokens) == 12


def test_text_that_spells_an_image_s_tokens_stays_text(line):
    checkpoint, _ = line
    processor = checkpoint.spec.vision.processor
    token = checkpoint.tokenizer.control_tokens[processor.image_token]
    quoting = request_about(checkpoint, processor.placeholder + processor.image_token, WIDE)
    assert quoting.prompt.count(token) == request_about(checkpoint, WIDE).prompt.count(token)


def test_what_cannot_be_done_with_images_is_refused_at_the_start(tmp_path):
    write_vision_line("gemma3", tmp_path)
    with pytest.raises(StartupError, match="max_pixels is not supported"):
        Checkpoint.open(tmp_path, options=ModelOptions(processor_changes={"max_pixels": 9}))
    edit_json(tmp_path / "preprocessor_config.json", do_pan_and_scan=True)
    with pytest.raises(StartupError, match=r"do_pan_and_scan.*--language-model-only"):
        Checkpoint.open(tmp_path)
    assert not Checkpoint.open(tmp_path, options=ModelOptions(language_model_only=True)).spec.vision


def test_pictures_of_any_shape_get_transformers_tiles():
    rng = random.Random(0)
    sizes = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}}
    tiled = Idefics3Processor(patch_size=4, merge_size=2, tile_size=32, **sizes)
    areas = {"shortest_edge": 500, "longest_edge": 9000}
    whole = QwenProcessor(patch_size=4, merge_size=2, size=areas)
    for size in [
        (1, 1),
        (200, 1),
        *((rng.randint(2, 300), rng.randint(2, 300)) for _ in range(60)),
    ]:
        picture = WIDE.resize(size)
        theirs = transformers.Idefics3ImageProcessorPil(**sizes)(picture).pixel_values[0]
        ours = np.stack(tiled.tiles(picture)).transpose(0, 3, 1, 2) / 127.5 - 1
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
        assert tiled.plan(size).tiles == len(ours)
        theirs = transformers.Qwen2VLImageProcessorPil(size=areas, patch_size=4)(picture)
        plan = whole.plan(size)
        assert theirs.image_grid_thw.tolist() == [[1, 2 * plan.rows, 2 * plan.columns]]
        assert 4 * plan.rows * plan.columns <= whole.most_patches


def _rotated_by_a_camera():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(WIDE.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=98)


GREY = WIDE.convert("L")
BLANK = Image.new("RGB", WIDE.size, "white")
FILES = {
    "JPEG on its side": (_rotated_by_a_camera(), WIDE),
    "spoilt EXIF": (saved(WIDE, "WEBP", lossless=True, exif=b"spoilt"), WIDE),
    "transparent 16 bits": (saved(Image.new("I;16", WIDE.size, 1000), transparency=1000), BLANK),
    "progressive JPEG": (saved(WIDE, "JPEG", progressive=True, quality=98), WIDE),
    "CMYK": (saved(WIDE.convert("CMYK"), "JPEG", quality=98), WIDE),
    "WebP": (saved(WIDE, "WEBP", lossless=True), WIDE),
    "greyscale": (saved(GREY), GREY),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "palette": (saved(WIDE.quantize()), WIDE),
    "animation": (saved(WIDE, "GIF", save_all=True, append_images=[BLANK]), WIDE),
    "transparent": (saved(Image.new("RGBA", WIDE.size)), BLANK),
    "transparent grey": (saved(Image.new("LA", WIDE.size)), BLANK),
    "transparent palette": (saved(Image.new("P", WIDE.size), transparency=0), BLANK),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_as_a_viewer_shows_it(kind):
    content, shown = FILES[kind]
    difference = np.asarray(files.decode(content), float) - np.asarray(shown.convert("RGB"))
    assert np.abs(difference).mean() < 4  # of 255, for what JPEG and a palette lose


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a PNG"),
        (saved(WIDE, "TIFF"), "not a PNG"),
        (saved(WIDE)[:-200], "cut short"),
        (saved(WIDE, "JPEG")[:-200], "cut short"),
        (saved(Image.new("1", (9000, 9000))), "over the limit of 67108864 pixels"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(RequestError, match=cause):
        files.decode(content)


def test_a_data_url_is_read_however_its_base64_is_written(monkeypatch):
    monkeypatch.setattr(files, "_PIECE_CHARACTERS", 23)
    for length in range(200, 204):
        content = random.Random(length).randbytes(length)
        plain = b64encode(content).decode()
        others = encodebytes(content).decode(), urlsafe_b64encode(content).decode(), quote(plain)
        for text in plain, plain.rstrip("="), *others:
            assert files.read_data_url(f"DATA:image/jpg;base64,{text}") == content
    with pytest.raises(RequestError, match="not valid base64"):
        files.read_data_url("data:image/png;base64,<paste here>")


@pytest.mark.cluster
def test_smolvlm_s_released_weights_match_transformers_on_photographs():
    folder, size = locate("HuggingFaceTB/SmolVLM-256M-Instruct"), {"longest_edge": 1024}
    checkpoint = Checkpoint.open(folder, options=ModelOptions(processor_changes={"size": size}))
    parts = photograph("china").crop((0, 0, 640, 300)), "What is in this picture?"
    asked = request_about(checkpoint, *parts, max_tokens=24, temperature=0, logprobs=0)
    with driving(folder, mm_processor_kwargs={"size": size}) as driver:
        (output,) = driver.run(asked)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    oracle = Oracle(model, transformers.AutoProcessor.from_pretrained(folder, size=size))
    print(oracle.processor.decode(ids(output)))
    assert errors(oracle, parts, asked, output).max() < 2e-3
