"""Where quantized graphs are written: to a file, or to a folder."""
