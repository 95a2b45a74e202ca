"""Files and options, good and bad."""

import logging
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from logprobe.adapters.llamacpp import loading
from logprobe.adapters.llamacpp.model import Model
from logprobe.adapters.llamacpp.tokenizer import GGUFTokenizer
from logprobe.contract import LoadError
from support.converted import converted
from support.gguf_files import (
    TINY_CONFIG,
    add_llama,
    add_tiny_vocabulary,
    tiny_gguf,
    tiny_vocabulary,
    tiny_weights,
    writing,
)
from support.hub import local_hub
from support.scores import logprobs_of
from support.server import LOGPROBE


def refusal(load, path, **options):
    with pytest.raises(LoadError) as caught:
        load(path, **options)
    return caught.value.message


@pytest.mark.parametrize("keep", [4, 10, 24, 60, 3000, 9000, 20000, 100_000, -40])
def test_a_truncated_file_gets_one_sentence_and_no_log(load, tmp_path, caplog, capfd, keep):
    path = tmp_path / "cut.gguf"
    path.write_bytes(tiny_gguf().read_bytes()[:keep])
    assert refusal(load, path) == f"'{path}' is cut short or damaged: download or write it again."
    assert (caplog.text, capfd.readouterr().err) == ("", "")


@pytest.mark.parametrize("content", [b"", b"GG", b"<!doctype html>"])
def test_another_kind_of_file_is_named_as_such(load, tmp_path, content):
    (path := tmp_path / "other.gguf").write_bytes(content)
    assert refusal(load, path) == f"'{path}' is not a GGUF file."


def test_a_missing_file_and_a_folder(load, tmp_path):
    assert "No such file" in refusal(load, tmp_path / "none.gguf")
    assert "Is a directory" in refusal(load, tmp_path)


def test_an_unknown_architecture_is_named(load, tmp_path):
    with writing(path := tmp_path / "new.gguf", "new\x1b[2Jfangled") as writer:
        add_tiny_vocabulary(writer)
    assert refusal(load, path).endswith("unknown model architecture: 'new [2Jfangled'.")


def twice(vocabulary):
    return [vocabulary[1], *vocabulary[1:]]


def without_a_space(vocabulary):
    return [(t.replace("▁", "\u2582").replace("<0xE2>", "[0xE2]"), kind) for t, kind in vocabulary]


@pytest.mark.parametrize(
    ("change", "keys", "words"),
    [
        (twice, {}, "(llama-vocab.cpp:"),
        (without_a_space, {}, "no token for a space"),
        (list, {"llama.expert_count": 4}, "n_expert_used_max > 0"),
        (list, {}, "unsupported types"),
    ],
    ids=["tokens", "spelling", "settings", "arithmetic"],
)
def test_a_file_on_which_llama_cpp_would_abort_is_refused(load, tmp_path, change, keys, words):
    weights = tiny_weights()
    with writing(path := tmp_path / "bad.gguf", "llama") as writer:
        add_tiny_vocabulary(writer, vocabulary=change(tiny_vocabulary()))
        if words == "unsupported types":
            writer.add_tensor("output_norm.weight", weights.pop("model.norm.weight").astype("f2"))
        add_llama(writer, TINY_CONFIG, weights)
        for key, value in keys.items():
            writer.add_uint32(key, value)
    assert words in refusal(load, path, threads=2)
    assert load(tiny_gguf()).capabilities.runner == "llamacpp"


@pytest.mark.parametrize("kind", ["I8", "I16", "I32", "I64", "F64", "Q8_1"])
def test_a_matrix_of_a_type_that_llama_cpp_cannot_multiply_is_refused(load, tmp_path, kind):
    weights, kind = tiny_weights(), gguf.GGMLQuantizationType[kind]
    shape = gguf.quant_shape_to_byte_shape(weights.pop("lm_head.weight").shape, kind)
    with writing(path := tmp_path / "bad.gguf", "llama") as writer:
        add_tiny_vocabulary(writer)
        add_llama(writer, TINY_CONFIG, weights)
        writer.add_tensor("output.weight", np.ones(shape, np.uint8), raw_dtype=kind)
    assert f"'output.weight', of the type {kind.name.lower()}." in refusal(load, path)


@pytest.mark.parametrize("missing", [None, b"\n", b"a"])
def test_a_vocabulary_on_which_rwkvs_tokenizer_would_hang_is_refused(tmp_path, missing):
    tokens = [b"<s>", *(bytes([byte]) for byte in range(256)), b"\n\n", b"ab"]
    with writing(path := tmp_path / "rwkv.gguf", "llama") as writer:
        writer.add_tokenizer_model("rwkv")
        # As llama.cpp's converter spells them.
        writer.add_token_list([repr(token)[2:-1] for token in tokens if token != missing])
        add_llama(writer, TINY_CONFIG, tiny_weights(len(tokens) - bool(missing)))
    if missing:
        assert "marked as RWKV's" in refusal(Model, path, vocabulary_only=True)
    else:
        assert GGUFTokenizer(Model(path)).encode("aab\n\n") == [1 + ord("a"), 258, 257]


@pytest.mark.parametrize("window", [2**31 - 1, 2**32 - 1])
def test_an_impossible_sliding_window_is_refused(load, tmp_path, window):
    shutil.copy(converted("gpt_oss")[0], path := tmp_path / "bad.gguf")
    field = gguf.GGUFReader(path, "r+").fields["gpt-oss.attention.sliding_window"]
    field.parts[field.data[0]][0] = window
    assert "sliding window is impossibly long" in refusal(load, path)


def test_a_model_that_attends_both_ways_is_refused(load, tmp_path):
    with writing(path := tmp_path / "encoder.gguf", "llama") as writer:
        add_tiny_vocabulary(writer)
        add_llama(writer, TINY_CONFIG, tiny_weights())
        writer.add_causal_attention(False)
    assert refusal(load, path) == f"'{path}' is not a causal language model."


@pytest.mark.parametrize("labels", [[], ["good", "bad"], ["yes", "no"]])
def test_a_classifier_is_refused_unless_its_head_copies_yes_and_no(load, tmp_path, labels):
    with writing(path := tmp_path / "ranker.gguf", "llama") as writer:
        add_tiny_vocabulary(writer)
        add_llama(writer, TINY_CONFIG, tiny_weights())
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(labels)
    if labels == ["yes", "no"]:
        assert Model(path).vocab_size == Model(tiny_gguf()).vocab_size
    else:
        assert "is a classifier" in refusal(load, path)


def test_a_file_that_is_written_again_leaves_the_loaded_model_alone(load, tmp_path):
    (path := tmp_path / "tiny.gguf").write_bytes(tiny_gguf().read_bytes())
    backend = load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert logprobs_of(backend, range(5, 20)) == logprobs_of(load(tiny_gguf()), range(5, 20))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_type": "f8"}, "--kv-type is one of auto, f32, f16, bf16, q8_0, q4_0"),
        ({"max_model_len": 5000}, "allows only 4096"),
        ({"max_model_len": 4096, "cache_gb": 1e-4}, "raise --cache-gb"),
        ({"threads": 0}, "--threads"),
        ({"threads": 100_000}, "--threads"),
    ],
)
def test_options_that_cannot_be_served(load, options, words):
    assert words in refusal(load, tiny_gguf(), **options)


@pytest.mark.parametrize("kv_type", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_options_reach_llama_cpp_and_its_log_reaches_ours(load, caplog, capfd, kv_type):
    with caplog.at_level(logging.DEBUG, "logprobe.llamacpp"):
        backend = load(tiny_gguf(), kv_type=kv_type, gpu_layers=0, max_model_len=100)
    assert backend.capabilities.context_length == 100
    assert f"K ({kv_type})" in caplog.text
    assert all(record.levelno == logging.DEBUG for record in caplog.records)
    assert capfd.readouterr().err == ""


def test_gpu_layers_on_a_build_for_the_cpu_says_how_to_get_another(load, caplog):
    load(tiny_gguf(), gpu_layers=0)
    assert caplog.text == ""
    load(tiny_gguf(), gpu_layers=99)
    assert "--gpu-layers has no effect" in caplog.text and "GGML_METAL" in caplog.text


def test_other_bindings_are_refused(load, monkeypatch):
    monkeypatch.setattr(loading, "version", lambda _: "0.3.2")
    assert "pip install llama-cpp-python==" in refusal(load, tiny_gguf())


def write_split(folder):
    writer = gguf.GGUFWriter(folder / "tiny.gguf", "llama", split_max_tensors=12)
    add_tiny_vocabulary(writer)
    add_llama(writer, TINY_CONFIG, tiny_weights())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("*.gguf"))


def test_the_identity_follows_every_part_and_the_type_of_the_cache(load, tmp_path):
    first, last = write_split(tmp_path)
    before = load(first).identity()
    assert before["kv_type"] == "f32"
    assert load(first, kv_type="f16").identity() == before | {"kv_type": "f16"}
    (moved := tmp_path / "moved").mkdir()
    for part in (first, last):
        (moved / part.name).write_bytes(part.read_bytes())
    assert load(moved / first.name).identity() == before
    data = bytearray(last.read_bytes())
    data[-400] ^= 1
    last.write_bytes(data)
    assert load(first).identity()["weights"] != before["weights"]


def test_a_split_file_on_the_hub_is_fetched_whole(load, tmp_path, monkeypatch):
    write_split(tmp_path)
    parts = {path.name: path.read_bytes() for path in tmp_path.glob("*-of-*.gguf")}
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.push("owner/repo", parts)
        assert load("owner/repo:tiny-00001-of-00002.gguf").capabilities.context_length == 4096


def test_the_command_says_one_sentence_of_a_bad_file(tmp_path):
    (path := tmp_path / "cut.gguf").write_bytes(tiny_gguf().read_bytes()[:100_000])
    command = [LOGPROBE, "serve", str(path), "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    _loading, complaint = result.stderr.splitlines()
    assert "is cut short" in complaint


def test_neither_torch_nor_transformers_is_imported():
    code = (
        "import sys; from logprobe.adapters import load_backend; "
        "load_backend(sys.argv[1], runner='llamacpp');"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_gguf()]) == b"set()\n"
