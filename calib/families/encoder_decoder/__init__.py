"""Encoder-decoders, which write a text for a recording, a picture or another text."""

from calib.families.encoder_decoder.graphs import is_seq2seq
from calib.families.family import Family, Source
from calib.job import Job


def recognize(source: Source, job: Job) -> Family | None:
    if source.folder is None or not source.path.is_dir() or not is_seq2seq(source.folder):
        return None
    from calib.families.encoder_decoder.family import EncoderDecoderFamily  # it needs libraries that are slow to import

    return EncoderDecoderFamily(source, job)
