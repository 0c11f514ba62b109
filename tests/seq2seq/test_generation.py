import json

import pytest

from calib.errors import InputError
from calib.folders.layout import open_folder
from calib.seq2seq.generation import read_generation

WHISPER = {
    "lang_to_id": {"<|en|>": 10, "<|fr|>": 11},
    "task_to_id": {"transcribe": 20, "translate": 21},
    "no_timestamps_token_id": 30,
}


def generation_of(folder, generation, config=None):
    (folder / "encoder_model.onnx").touch()
    (folder / "config.json").write_text(json.dumps(config or {"decoder_start_token_id": 1, "eos_token_id": 2}))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_generation(open_folder(folder))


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
