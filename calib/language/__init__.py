"""Language models: decoders that are calibrated on text, and judged by the next token that they predict."""
