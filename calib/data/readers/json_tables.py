"""Samples from .json tables. Beside any other samples, such files are taken for settings or annotations."""

from calib.data.readers.reader import TABLE_OPTIONS, Rank, Reader
from calib.data.readers.tables import read_tables

READER = Reader("JSON tables", ("json", "json.gz"), read_tables, Rank.SETTINGS, TABLE_OPTIONS)
