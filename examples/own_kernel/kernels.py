"""A custom operator. Its launcher stands for one that starts a Triton or C++ kernel, which trusts its arguments."""

import torch


def launch(rows: torch.Tensor, ends: list[int]) -> torch.Tensor:
    return torch.stack([rows[start:end].sum(0) for start, end in zip([0, *ends], ends, strict=False)])


@torch.library.custom_op("pooling::segment_sum", mutates_args=())
def segment_sum(rows: torch.Tensor, ends: list[int]) -> torch.Tensor:
    return launch(rows, ends)


segment_sum.register_fake(lambda rows, ends: rows.new_empty(len(ends), rows.shape[1]))
