"""Case files: the format, saving and replay."""
