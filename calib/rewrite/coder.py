"""Former names."""

from calib.encode.quantizer import WeightQuantizer

Coder = WeightQuantizer
