"""Running a quantized model beside its float model. Nothing here assumes that calib made either."""
