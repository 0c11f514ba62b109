"""Samples from text files: a line is a sample."""

from calib.data.readers.reader import Rank, Reader
from calib.data.readers.tables import read_tables

READER = Reader("text", ("txt",), read_tables, Rank.TEXT)
