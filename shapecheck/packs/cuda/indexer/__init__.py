"""The kernels that score and choose the keys of sparse attention."""
