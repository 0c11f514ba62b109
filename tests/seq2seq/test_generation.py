import json

import pytest

from calib.data.options import DataOptions
from calib.data.preprocess.languages import marked_source
from calib.errors import InputError
from calib.families.encoder_decoder.generation import read_generation
from calib.folders.layout import open_folder

WHISPER = {
    "lang_to_id": {"<|en|>": 10, "<|fr|>": 11},
    "task_to_id": {"transcribe": 20, "translate": 21},
    "no_timestamps_token_id": 30,
}


def generation_of(folder, generation, config=None, **options):
    (folder / "encoder_model.onnx").touch()
    (folder / "config.json").write_text(json.dumps(config or {"decoder_start_token_id": 1, "eos_token_id": 2}))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_generation(open_folder(folder), DataOptions(**options))


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({}, (1,)),
        ({"decoder_start_token_id": 0}, (0,)),
        ({"forced_bos_token_id": 0}, (1, 0)),
        (WHISPER, (1, None, 20, 30)),
        (WHISPER | {"forced_decoder_ids": [[1, None], [2, 21]]}, (1, None, 21, 30)),
        (WHISPER | {"forced_decoder_ids": [[1, 10], [2, 20], [3, 30]]}, (1, 10, 20, 30)),
        (WHISPER | {"forced_decoder_ids": [[1, 10], [2, 20]], "language": "fr", "task": "translate"}, (1, 11, 21, 30)),
        (WHISPER | {"forced_decoder_ids": [[1, 10], [2, 21]], "language": "French"}, (1, 11, 20, 30)),
        ({"forced_decoder_ids": [[1, 30]], "no_timestamps_token_id": 30}, (1, 30)),
    ],
)
def test_the_prompt_follows_the_generation_config(settings, prompt, tmp_path):
    assert generation_of(tmp_path, settings).prompt == prompt


def test_a_text_ends_within_the_positions_of_its_decoder(tmp_path):
    config = {"decoder_start_token_id": 1, "decoder": {"eos_token_id": [2, 3], "max_position_embeddings": 40}}

    found = generation_of(tmp_path, {"num_beams": 4}, config)

    assert (found.most_tokens, found.stops) == (39, {2, 3})
    assert "num_beams" in found.notes[0]


def test_a_malformed_setting_is_named(tmp_path):
    with pytest.raises(InputError, match=r"generation_config\.json.*suppress_tokens"):
        generation_of(tmp_path, {"suppress_tokens": "none"})


def test_whisper_is_told_a_language_that_it_has(tmp_path):
    assert generation_of(tmp_path, WHISPER | {"language": "en"}, source_language="french").prompt == (1, 11, 20, 30)
    with pytest.raises(InputError, match=r"generation_config\.json: the model has no language 'hindi'"):
        generation_of(tmp_path, WHISPER | {"language": "hindi"})


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({"min_length": 6, "max_length": 12}, 5, 11),
        ({"min_length": 6, "max_length": 12, "forced_bos_token_id": 0, "forced_eos_token_id": 2}, 4, 9),
        ({"min_new_tokens": 4, "max_new_tokens": 9, "max_length": 99, "forced_bos_token_id": 0}, 3, 8),
    ],
)
def test_lengths_are_counted_as_transformers_counts_them(settings, least, most, tmp_path):
    found = generation_of(tmp_path, settings)

    assert (found.banned_after(least - 1), found.banned_after(least), found.most_tokens) == ([2], [], most)


TRANSLATOR = {"model": {"vocab": {"</s>": 2, "en_XX": 7}}, "added_tokens": [{"content": "fr_XX", "id": 8}]}


@pytest.mark.parametrize(("kind", "prompt"), [("MBart50Tokenizer", (1, 8)), ("MBartTokenizerFast", (8,))])
def test_a_translator_needs_its_target_language(kind, prompt, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(TRANSLATOR))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))

    assert generation_of(tmp_path, {}, target_language="fr_XX").prompt == prompt
    assert generation_of(tmp_path, {"forced_bos_token_id": 7}).prompt == (1, 7)
    with pytest.raises(InputError, match="Pass --target-language"):
        generation_of(tmp_path, {"forced_bos_token_id": 0})
    with pytest.raises(InputError, match="Did you mean 'fr_XX'"):
        generation_of(tmp_path, {}, target_language="fr-XX")


@pytest.mark.parametrize(
    ("kind", "language", "marks"),
    [("MBart50Tokenizer", None, ["en_XX", "A", "</s>"]), ("MBartTokenizer", "fr_XX", ["A", "</s>", "fr_XX"])],
)
def test_a_source_text_is_marked_with_its_language(kind, language, marks):
    template = marked_source(TRANSLATOR, {"tokenizer_class": kind}, language)["post_processor"]["single"]

    assert [piece["id"] for entry in template for piece in entry.values()] == marks
