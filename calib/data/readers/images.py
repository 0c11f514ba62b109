"""Samples from whatever pictures Pillow reads. It is imported only when there are some."""

from pathlib import Path

from calib.data.preprocess.sound import describes_audio
from calib.data.readers.reader import PICTURE_OPTIONS, Listing, Reader
from calib.data.source import ReadRequest, SampleSource


def read_images(listing: Listing, request: ReadRequest) -> SampleSource:
    from calib.data.preprocess.pixels import image_encoder

    encode = image_encoder(listing.folder, request)
    return SampleSource(listing.folder, listing.files, lambda index: encode(listing.folder / listing.files[index]))


def _recognizes(path: Path) -> bool:
    from calib.data.files.images import is_image

    return is_image(path)


READER = Reader(
    "images",
    ("jpg", "png", "webp", "jpeg", "jfif", "bmp", "tif", "tiff", "gif", "avif", "ppm", "pgm", "pbm", "pnm", "jp2"),
    read_images,
    options=PICTURE_OPTIONS,
    asked_for=lambda options: (options.preprocess and not describes_audio(options)) or options.mean,
    recognizes=_recognizes,
    may_be_listed=False,
)
