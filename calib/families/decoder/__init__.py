"""A language model, which is judged by how it predicts the next token."""

from calib.decoding.interface import is_decoder
from calib.families.family import Family, Source
from calib.job import Job


def recognize(source: Source, job: Job) -> Family | None:
    if source.folder is None or not is_decoder(source.folder, source.graph.graph.graph):
        return None
    from calib.families.decoder.family import DecoderFamily  # it needs libraries that are slow to import

    return DecoderFamily(source, job)
