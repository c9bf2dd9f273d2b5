"""vllm-gaudi#432: the largest bucket is clamped to the blocks that exist, and the smallest is not."""

import os
from unittest import mock

from vllm_gaudi.extension.bucketing.linear import warmup_range

STEP = 128


def configured_minimum():
    return max(int(os.environ.get("VLLM_DECODE_BLOCK_BUCKET_MIN", "1")), 1)


def faulty_buckets(blocks):
    return warmup_range([configured_minimum(), STEP, min(4096, max(blocks, STEP))])


def repaired_buckets(blocks):
    # Lowering the minimum only to the maximum would leave no multiple of the step between them.
    maximum = min(4096, max(blocks, STEP))
    return warmup_range([min(configured_minimum(), maximum // STEP * STEP), STEP, maximum])


@mock.patch.dict(os.environ, VLLM_DECODE_BLOCK_BUCKET_MIN="1024")
def faulty():
    return faulty_buckets(500)


@mock.patch.dict(os.environ, VLLM_DECODE_BLOCK_BUCKET_MIN="1024")
def repaired():
    return repaired_buckets(500)


def expected():
    return [384]
