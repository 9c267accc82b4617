"""Each family, from its real layout on disk, against transformers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import StartupError
from support.engines import driving, ids, random_prompt, request
from support.families import WRITERS, native, write_as_meta
from support.models import edit_json
from support.vocabularies import tiktoken_ranks

PROMPT = random_prompt(75, seed=1, vocabulary=360)
TOLERANCE = 1e-4  # as the real model's float32 rounding; a wrong mapping is out by about 1
AWKWARD_SIZES = {"codellama": [4], "yuan": [8]}


def probe():
    return request(PROMPT, max_tokens=30, ignore_eos=True, seed=1, logprobs=0, prompt_logprobs=0)


def run(folder, **settings):
    with driving(folder, max_model_len=128, **settings) as driver:
        (output,) = driver.run(probe())
    assert output.error is None
    return output.prompt_tokens + output.tokens


def errors_against(oracle, scored):
    tokens = PROMPT[:1] + [token.id for token in scored]
    with torch.inference_mode():
        expected = oracle(tokens).log_softmax(-1)[range(len(scored)), tokens[1:]]
    return (torch.tensor([token.logprob for token in scored]) - expected).abs()


def error_against(oracle, scored):
    return errors_against(oracle, scored).max()


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    """A family's name, a checkpoint of it, and its oracle."""
    folder = tmp_path_factory.mktemp("chat")
    return request.param, folder, WRITERS[request.param](folder)


def test_matches_transformers_and_is_the_same_at_any_size(written):
    family, folder, oracle = written
    alone = run(folder)
    assert error_against(oracle, alone) < TOLERANCE
    assert error_against(oracle, run(folder, kernels="reference")) < TOLERANCE
    unlike = {"kernels": "portable", "max_num_batched_tokens": 7}
    assert run(folder, tensor_parallel_size=3, **unlike) == alone
    for size in AWKWARD_SIZES.get(family, []):
        assert run(folder, tensor_parallel_size=size) == alone


def test_is_close_in_bfloat16_and_the_same_on_two_ranks(written):
    _, folder, oracle = written
    alone = run(folder, dtype="bfloat16")
    # The median, since a rounding may rightly send a token to another expert.
    assert errors_against(oracle, alone).median() < 8 * torch.finfo(torch.bfloat16).eps
    assert run(folder, dtype="bfloat16", tensor_parallel_size=2) == alone


@pytest.mark.parametrize("family", ["internlm", "falcon-40b", "mixtral"])
def test_biases_and_parallel_branches_survive_all_reduce(family, tmp_path):
    oracle = WRITERS[family](tmp_path)
    assert error_against(oracle, run(tmp_path, exact=False, tensor_parallel_size=2)) < TOLERANCE


def test_can_chat_and_counts_the_parameters_that_it_loads(written):
    _, folder, _ = written
    checkpoint = Checkpoint.open(folder)
    tokenizer, spec = checkpoint.tokenizer, checkpoint.spec
    chat = ChatFormat.load(folder, tokenizer, None)

    def controls(text):
        turns = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
        return [token for token in chat.encode(turns) if token in tokenizer.control_ids]

    assert controls("".join(tokenizer.control_tokens)) == controls("tea")
    assert checkpoint.end_tokens

    stored = checkpoint.format.tensors()
    learnt = [pieces for name, pieces in stored.items() if "freq" not in name]
    count = sum(piece.numel() for pieces in learnt for piece in pieces.map())
    assert spec.parameters() == count


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_yuan_s_filter_survives_chunks_prefix_hits_and_preemption(tmp_path, dtype):
    WRITERS["yuan"](tmp_path)

    def requests():
        return [
            request(PROMPT[:n], max_tokens=40, ignore_eos=True, seed=n, logprobs=0)
            for n in (75, 65, 49, 33, 1)
        ]

    with driving(tmp_path, enable_prefix_caching=False, dtype=dtype) as driver:
        alone = [driver.run(each)[0].tokens for each in requests()]
    for budget in (5, 16, 512):
        with driving(
            tmp_path, kv_cache_tokens=160, max_num_batched_tokens=budget, dtype=dtype
        ) as driver:
            outputs = driver.run(*requests())
            assert driver.engine.load.preemptions > 0
        assert [output.tokens for output in outputs] == alone
        assert outputs[1].cached_tokens == 64


@pytest.fixture(scope="module")
def as_meta(real_model, tmp_path_factory):
    """The real weights, in Meta's layout."""
    folder, model = (
        tmp_path_factory.mktemp("meta"),
        AutoModelForCausalLM.from_pretrained(real_model),
    )
    write_as_meta(
        folder, model, shards=3, embedding_axis=1, vocab_size=-1, multiple_of=256, rope_theta=1e5
    )
    return folder


@pytest.mark.cluster
def test_the_real_weights_in_meta_s_layout_give_the_same_tokens(real_model, as_meta):
    prompt = Checkpoint.open(real_model).tokenizer.encode("Here is how to make tea:")
    replies = []
    for folder, size in ((real_model, 1), (as_meta, 2)):
        with driving(folder, tokenizer=str(real_model), tensor_parallel_size=size) as driver:
            replies += driver.run(request(prompt, max_tokens=40, temperature=0, logprobs=5))
    assert len(ids(replies[0])) == 40
    assert replies[0].tokens == replies[1].tokens


def refusal(folder):
    with pytest.raises(StartupError) as caught, driving(folder):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("family", "lost", "cause"),
    [
        ("internlm", "pytorch_model-00002-of-00003.bin", "00002-of-00003.bin is missing"),
        ("meta-llama-2", "consolidated.00.pth", "consolidated.00.pth is missing"),
        ("meta-llama-2", "consolidated.01.pth", "is a shard missing?"),
        ("meta-llama-2", "tokenizer.model", "--tokenizer"),
        (
            "yuan-megatron-2x2",
            "iter_0000007/mp_rank_01_001/model_optim_rng.pt",
            "001/model_optim_rng.pt is missing",
        ),
    ],
)
def test_a_missing_file_is_named(tmp_path, family, lost, cause):
    WRITERS[family](tmp_path)
    (tmp_path / lost).unlink()
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("family", ["yuan", "meta-llama-3", "yuan-megatron-1x1"])
def test_a_truncated_pickle_is_named(tmp_path, family):
    WRITERS[family](tmp_path)
    path = Checkpoint.open(tmp_path).format.weight_files()[-1]
    path.write_bytes(path.read_bytes()[:-500])
    assert f"{path} is truncated" in refusal(tmp_path)


@pytest.mark.parametrize("family", ["yuan", "yuan-megatron-1x1"])
def test_nothing_that_a_pickle_names_is_run(tmp_path, family):
    class Trap:
        def __reduce__(self):
            return (open, (str(tmp_path / "sprung"), "w"))

    WRITERS[family](tmp_path)
    (path,) = Checkpoint.open(tmp_path).format.weight_files()
    torch.save({"trap": Trap()}, path)
    assert str(path) in refusal(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_an_older_fine_tune_s_added_tokens_are_control_tokens(tmp_path):
    WRITERS["internlm"](tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<|im_end|>": 360, "<|im_start|>": 361}')
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.tokenizer.encode("<|im_start|><|im_end|>") == [1, 361, 360]
    assert 360 in checkpoint.end_tokens


def test_another_model_s_tokenizer_is_refused(tmp_path, real_model):
    WRITERS["chatglm3"](tmp_path)
    with pytest.raises(StartupError, match="another model's tokenizer"):
        Checkpoint.open(tmp_path, str(real_model))
    (tmp_path / "tokenizer.model").write_bytes(tiktoken_ranks())
    assert "neither Qwen's nor a Llama's" in refusal(tmp_path)


def test_a_tokenizer_with_far_too_few_tokens_is_refused(real_model, tiny_model):
    with pytest.raises(StartupError, match="49,152: it is truncated, or another model's"):
        Checkpoint.open(real_model, str(tiny_model))


@pytest.mark.parametrize(
    ("name", "files", "tokenizer", "expected"),
    [
        ("THUDM/chatglm3-6b", {"tokenizer_config.json": "{}"}, None, "ChatGLM3"),
        ("/runs/chatglm2/ChatGLM3-6B-32k", {}, None, "ChatGLM3"),
        ("THUDM/codegeex2-6b", {}, None, "ChatGLM2"),
        ("out", {"tokenization_chatglm.py": ""}, None, "ChatGLM2"),
        ("out", {"tokenizer_config.json": '{"x": "<|user|>"}'}, None, "ChatGLM3"),
        ("out", {"other/tokenization_chatglm.py": "<|user|>"}, "other", "ChatGLM3"),
        ("out", {"other/tokenization_chatglm.py": "<|user|>"}, "other/tokenizer.model", "ChatGLM3"),
        ("out", {}, "chatglm3", "ChatGLM3"),
        ("out", {}, "models--THUDM--chatglm3-6b/snapshots/0a1b", "ChatGLM3"),
        ("out", {"tokenizer_config.json": "{}"}, None, "nothing says which"),
        ("chatglm3", {"other/tokenization_chatglm.py": ""}, "other", "says 3, but .* says 2"),
    ],
)
def test_chatglm_s_version_is_found_or_asked_for(tmp_path, name, files, tokenizer, expected):
    (folder := tmp_path / "model").mkdir()
    WRITERS["chatglm3"](folder)
    (folder / "tokenization_chatglm.py").unlink()
    edit_json(folder / "config.json", _name_or_path=name)
    if tokenizer:
        (elsewhere := folder / tokenizer.removesuffix("tokenizer.model")).mkdir(parents=True)
        (folder / "tokenizer.model").rename(elsewhere / "tokenizer.model")
        tokenizer = str(folder / tokenizer)
    for file, text in files.items():
        (folder / file).write_text(text)
    if expected.startswith("ChatGLM"):
        assert type(Checkpoint.open(folder, tokenizer).family).__name__ == expected
    else:
        with pytest.raises(StartupError, match=expected):
            Checkpoint.open(folder, tokenizer)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Qwen2", {"use_sliding_window": True, "max_window_layers": 0}),
        ("Qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("Qwen3", {"use_sliding_window": True, "max_window_layers": 2}),
        ("Ministral", {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}),
    ],
)
def test_a_window_may_cover_any_of_the_layers(tmp_path, name, keys):
    oracle = native(name, sliding_window=20, num_key_value_heads=2, **keys)(tmp_path)
    if name == "Ministral":  # whose releases say that they are Mistrals
        edit_json(tmp_path / "config.json", model_type="mistral")
    alone = run(tmp_path)
    assert error_against(oracle, alone) < TOLERANCE
    assert run(tmp_path, max_num_batched_tokens=7) == alone


def test_leftovers_in_a_folder_do_not_hide_its_weights_but_a_broken_link_is_named(tmp_path):
    WRITERS["mistral"](tmp_path)
    (tmp_path / "params.json").write_text("{}")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    assert Checkpoint.open(tmp_path).format.weight_files() == [tmp_path / "model.safetensors"]
    (tmp_path / "special_tokens_map.json").symlink_to("../blobs/lost")
    assert "special_tokens_map.json is a link" in refusal(tmp_path)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("layout", "quantization"),
    [("hugging face", "auto"), ("meta", "auto"), ("hugging face", "int8")],
)
def test_a_rank_never_holds_much_more_than_its_shard(real_model, as_meta, layout, quantization):
    """Mapped files do not count: the system takes those pages back whenever it needs them."""
    folder = as_meta if layout == "meta" else real_model
    script = Path(__file__).with_name("peak_memory.py")
    peak, shard = map(
        int,
        subprocess.check_output([sys.executable, script, folder, real_model, quantization]).split(),
    )
    print(f"The peak was {peak / shard:.2f} times the shard")
    assert peak < 1.25 * shard
