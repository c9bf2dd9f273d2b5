"""FlashInfer's `BatchSparseMLADecodePagedTSWrapper`. From 0.7.8 a run with `validate=False` checks next to nothing."""

from dataclasses import replace
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.alignment import check_aligned
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import workspace
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    dtype,
    each_at_most,
    each_between,
    in_capture,
    non_decreasing,
    on_device,
    planned,
    remembered,
    tensor,
    unknown,
)
from shapecheck.vocabulary import lengths as values_of

HOME = "flashinfer.attention.prims_ts"
WRAPPER = "BatchSparseMLADecodePagedTSWrapper"
INIT = f"{HOME}.{WRAPPER}.__init__"
PLAN = f"{HOME}.{WRAPPER}.plan"
GPUS = ">=10,<=10.7,!=10.1"
WIDTH = 512
FORMATS = (("native", "native"), ("nvfp4", "nvfp4"), ("nvfp4.fp8rope", "nvfp4.fp8rope"), ("fp8", "nvfp4"))
RECORD_BYTES = {"nvfp4": 288, "nvfp4.fp8rope": 352, "fp8": 512}

_SOURCE = "source: FlashInfer 0.7.6.post1 to 0.7.8, flashinfer/attention/prims_ts, mla_decode"

SIZES = Rule(
    "prims-sparse-sizes",
    "a plan has requests, queries and indices, at most 128 heads, a latent width of 512 and a rotary one of 0 or 64",
    hint="plan with this rank's heads, and leave out a step without queries",
    source=_SOURCE,
    messages=(
        "sparse MLA requires kv_lora_rank=512",
        "num_qo_heads must be at most 128",
        "qk_rope_head_dim must be 0 or 64",
        "source capacities must be nonnegative integers",
        "the primary selected-slot capacity must be positive",
        "query/route extent exceeds the int32 kernel domain",
    ),
)
FORMAT = Rule(
    "prims-sparse-format",
    "both caches have one format, or fp8 comes with nvfp4; packed ones need an fp8 query, "
    "with a rotary part only in nvfp4.fp8rope",
    hint='quantise the query, or plan with kv_cache_format="native"',
    source=_SOURCE,
    messages=(
        "cache formats must be native/native",
        "NVFP4 KV formats require E4M3 Q",
        "nvfp4.fp8rope requires 512 NoPE",
        "nvfp4/fp8 require D512",
    ),
)
SCALE = Rule(
    "prims-sparse-scale",
    "a scale is a positive number or one float32, of the same kind in plan and run; only an fp8 cache has its own",
    hint="plan with a tensor if run gets one, and fold the cache's scale into softmax_scale and output_scale",
    source=_SOURCE,
    messages=(
        "kv_cache_scale is only supported for an FP8 primary pool",
        "_scale must be a contiguous CUDA float32 tensor",
        "_scale must be finite and positive",
        "must have the same scalar/tensor type as plan()",
    ),
)
OPTIONS = Rule(
    "prims-sparse-not-planned",
    "run needs a compiled plan, and gets offsets, sinks, an extra cache or rotary tables exactly if they were planned",
    hint="keep a wrapper for each kind of layer",
    source=_SOURCE,
    messages=(
        "plan(compile=True) must be called before run()",
        "fixed queries do not accept qo_indptr",
        "qo_indptr must be a torch.Tensor",
        "extra pool and indices are required by the plan",
        "metadata is not expected by the plan",
        "attention_sinks presence must match the plan",
        "plan output quantization before passing RoPE/scale tensors",
    ),
)
CACHE = Rule(
    "prims-sparse-cache",
    "a cache has one head, and packed rows of the planned width; its pages are a whole number of rows apart",
    hint="view it as (rows, width) or (pages, page size, width)",
    source=_SOURCE,
    messages=(
        "kv_cache requires one KV head",
        "kv_cache must have shape [pages,page_size,",
        "kv_cache requires aligned compact rows",
        "kv_cache exceeds signed gather coordinate range",
    ),
)
INDICES = Rule(
    "prims-sparse-indices",
    "each query has a row of as many int32 indices as were planned, and an int32 count of those in use",
    hint="pad each row with -1 to max_topk, and pad or cut indices and counts together with the query",
    source=_SOURCE,
    messages=(
        "indices shape/dtype/device/stride",
        "invalid primary lengths",
        "invalid extra lengths",
        "length exceeds capacity",
        "indices and lengths are required by the plan",
    ),
)
INDEX = Rule(
    "prims-sparse-index-out-of-range",
    "an index in use names a row of the cache, or is -1 unless the plan has assume_valid_prefix",
    hint="an index counts rows from the start of the cache, with the gaps between its pages",
    source=_SOURCE,
    messages=("active index outside pool", "active prefix contains a hole"),
)
QUANTISED = Rule(
    "prims-sparse-quantised-output",
    "an fp8 result is made from queries of 512, in blocks of 32 or 128, for groups that divide the heads; "
    "it needs each query's position in a float32 table of (positions, 64)",
    hint="pass output_quant_block_size with num_output_groups, and token_positions with cos_sin_cache",
    source=_SOURCE,
    messages=(
        "fused output RoPE requires D512 attention",
        "output quantization options require output_quant_block_size",
        "output_quant_block_size must be",
        "out_scale_format must be",
        "num_output_groups must",
        "token_positions must",
        "cos_sin_cache must be 16-byte aligned contiguous",
    ),
)
VALIDATE = Rule(
    "prims-sparse-validated-in-capture",
    "validation reads the indices on the host, which a graph cannot capture",
    hint="pass validate=False",
    source=_SOURCE,
)
WORKSPACE = Rule(
    "prims-workspace-form",
    "the workspace is contiguous int8 or uint8",
    hint="view it as bytes, or leave it out to have one allocated",
    source=_SOURCE,
    messages=("workspace_buffer must have dtype torch.int8 or torch.uint8", "workspace_buffer must be contiguous"),
)
GPU = replace(gpu.KERNEL, messages=("attention-ts decode requires an SM100a",))
LAYOUT = replace(wrappers.LAYOUT, messages=("kv_layout must be NHD or HND",))
INPUT_DTYPE = replace(common.INPUT_DTYPE, messages=("native BF16 or E4M3 is required",))
WORKSPACE_SIZE = replace(workspace.SIZE, messages=("workspace_buffer is too small",))
PLANNED_DTYPE = replace(
    wrappers.PLANNED_DTYPE,
    messages=("query dtype must match the plan", "kv_cache must match the planned device and dtype"),
)
PLANNED_SHAPE = replace(
    wrappers.PLANNED_SHAPE,
    messages=("query must have shape [", "query last dimension must be", "query head count must match the plan"),
)
PLANNED_ROWS = replace(
    wrappers.PLANNED_ROWS,
    messages=(
        "query batch size must match the plan",
        "fixed query length must equal the planned max_q_len",
        "packed query total rows must be within",
        "invalid packed query offsets",
    ),
)
OFFSETS = replace(
    wrappers.INDEX_FORM,
    messages=("qo_indptr must be rank 1", "qo_indptr must have dtype torch.int32", "qo_indptr must start at 0"),
)
OFFSET_COUNT = replace(common.LENGTH_COUNT, messages=("qo_indptr must contain batch_size + 1",))
NOT_CUMULATIVE = replace(common.NOT_CUMULATIVE, messages=("qo_indptr must be nondecreasing",))
NOT_CONTIGUOUS = replace(flash.NOT_CONTIGUOUS, messages=("must be compact in [", "qo_indptr must be contiguous"))
SINKS = replace(wrappers.SINKS, messages=("attention_sinks must be contiguous CUDA FP32[H]",))
OUTPUT = replace(
    common.OUTPUT,
    messages=(
        "out must have dtype torch.bfloat16",
        "lse must be contiguous, 16-byte-aligned FP32",
        "out must ... group-major",
        "out_scale must be 16-byte aligned CUDA",
    ),
)


def names(method: str) -> list[str]:
    return [f"{HOME}.mla_decode.{WRAPPER}.{method}", f"{HOME}.variants.mla_decode.{WRAPPER}.{method}"]


@contract_for(INIT, aliases=names("__init__"))
def construct(self: Any, workspace_buffer: Array | None = None) -> Any:
    if workspace_buffer is not None:
        require(dtype(workspace_buffer) in ("int8", "uint8") and contiguous(workspace_buffer), WORKSPACE)
        require(on_device(workspace_buffer), flash.ON_DEVICE)
        check_aligned(workspace_buffer, 32)
    return remembered("workspace_buffer")


def is_number(scale: Any) -> bool:
    return isinstance(scale, (int, float))


def check_scale(scale: Any) -> None:
    if is_number(scale):
        require(0 < scale < 2**128, SCALE)
    elif scale is not None:
        require(dtype(scale) == "float32" and scale.shape in ((), (1,)), SCALE)
        require(on_device(scale), flash.ON_DEVICE)


def check_override(scale: Any, planned_scale: Any) -> None:
    if scale is not None:
        check_scale(scale)
        is_given_as_number = is_number(scale)
        is_planned_as_number = planned_scale is None or is_number(planned_scale)
        require(is_given_as_number == is_planned_as_number, SCALE)


def check_cache_scale(kv_cache_scale: Any, kv_cache_format: str) -> None:
    if kv_cache_format != "fp8" and kv_cache_scale is not None:
        require(is_number(kv_cache_scale) and kv_cache_scale == 1, SCALE)


def extra_format(kv_cache_format: str, extra_kv_cache_format: str | None) -> str:
    if extra_kv_cache_format is not None:
        return extra_kv_cache_format
    return "nvfp4" if kv_cache_format == "fp8" else kv_cache_format


def check_workspace(workspace_buffer: Array | None, log_sum_exps: int) -> None:
    if workspace_buffer is not None:
        require(workspace_buffer.numel() >= 4 * log_sum_exps and unknown(workspace.BY_GPU), WORKSPACE_SIZE)


@contract_for(PLAN, aliases=names("plan"))
def plan_batch(
    self: Any,
    device: Any,
    batch_size: int,
    num_qo_heads: int,
    *,
    max_topk: int,
    max_extra_topk: int = 0,
    max_q_len: int = 1,
    packed_query: bool = False,
    q_dtype: Any = "bfloat16",
    qk_rope_head_dim: int = 0,
    kv_cache_format: str = "native",
    extra_kv_cache_format: str | None = None,
    kv_layout: str = "NHD",
    use_attention_sinks: bool = False,
    return_lse: bool = False,
    assume_valid_prefix: bool = False,
    output_quant_block_size: int | None = None,
    out_scale_format: str = "ue8m0",
    num_output_groups: int | None = None,
    tuning: Any = None,
    kv_lora_rank: int = 512,
    softmax_scale: Any = None,
    output_scale: Any = 1.0,
    kv_cache_scale: Any = 1.0,
    compile: bool = True,
    enable_pdl: bool | None = None,
) -> Any:
    gpu.check_kernel(GPUS, GPU)
    require(kv_lora_rank == WIDTH, SIZES)
    require(qk_rope_head_dim in (0, 64), SIZES, stop=True)
    require(batch_size > 0, SIZES)
    require(max_q_len > 0, SIZES)
    require(0 < num_qo_heads <= 128, SIZES)
    require(max_topk > 0, SIZES)
    require(max_extra_topk >= 0, SIZES)
    require(batch_size * max_q_len * num_qo_heads < 2**31, SIZES)
    require(((max_topk + 127) // 128 + (max_extra_topk + 127) // 128) * 128 < 2**31 - 2**15, SIZES)
    require(dtype(q_dtype) in ("bfloat16", flash.FP8), INPUT_DTYPE)
    require(kv_layout in wrappers.LAYOUTS, LAYOUT)
    formats = (kv_cache_format, extra_format(kv_cache_format, extra_kv_cache_format))
    require(formats in FORMATS, FORMAT, stop=True)
    if kv_cache_format != "native":
        require(dtype(q_dtype) == flash.FP8, FORMAT)
        require((qk_rope_head_dim == 64) == (kv_cache_format == "nvfp4.fp8rope"), FORMAT)
    if output_quant_block_size is None:
        require(num_output_groups is None and out_scale_format == "ue8m0", QUANTISED)
    else:
        require(qk_rope_head_dim == 0, QUANTISED)
        require(output_quant_block_size in (32, 128), QUANTISED, stop=True)
        require(out_scale_format in ("fp32", "ue8m0"), QUANTISED)
        require(num_output_groups is not None and num_output_groups > 0, QUANTISED, stop=True)
        require(num_output_groups is None or num_qo_heads % num_output_groups == 0, QUANTISED, stop=True)
    check_scale(softmax_scale)
    check_scale(output_scale)
    check_scale(kv_cache_scale)
    check_cache_scale(kv_cache_scale, kv_cache_format)
    if tuning is not None:
        require(unknown("the options in tuning have no rules"), SIZES)
    check_workspace(planned(self, INIT).workspace_buffer, batch_size * max_q_len * num_qo_heads)
    return remembered("state")


def check_offsets(query: Array, qo_indptr: Array, batch_size: int, max_q_len: int, validate: bool) -> None:
    """Each row has its own indices, so the kernel never reads the offsets."""
    require(qo_indptr.ndim == 1 and dtype(qo_indptr) == "int32", OFFSETS, stop=True)
    require(contiguous(qo_indptr), NOT_CONTIGUOUS)
    require(len(qo_indptr) == batch_size + 1, OFFSET_COUNT, stop=True)
    if validate:
        ends = values_of(qo_indptr)
        require(ends[0] == 0, OFFSETS)
        require(non_decreasing(ends), NOT_CUMULATIVE)
        require(ends[-1] == query.shape[0], PLANNED_ROWS)
        query_lengths = differences(ends)
        require(each_at_most(query_lengths, max_q_len), PLANNED_ROWS)


def check_query(query: Array, qo_indptr: Array | None, plan: Any, validate: bool) -> None:
    require((qo_indptr is not None) == plan.packed_query, OPTIONS, stop=True)
    if qo_indptr is None:
        require(query.ndim == 4, PLANNED_SHAPE, stop=True)
        require(query.shape[:2] == (plan.batch_size, plan.max_q_len), PLANNED_ROWS, stop=True)
    else:
        require(query.ndim == 3, PLANNED_SHAPE, stop=True)
        require(query.shape[0] <= plan.batch_size * plan.max_q_len, PLANNED_ROWS)
        check_offsets(query, qo_indptr, plan.batch_size, plan.max_q_len, validate)
    require(query.shape[-2:] == (plan.num_qo_heads, WIDTH + plan.qk_rope_head_dim), PLANNED_SHAPE, stop=True)
    require(dtype(query) == dtype(plan.q_dtype), PLANNED_DTYPE, stop=True)


def check_cache(cache: Array, cache_format: str, query: Array, plan: Any) -> int:
    """Gives the rows that an index can name."""
    width = query.shape[-1] if cache_format == "native" else RECORD_BYTES[cache_format]
    if cache_format == "native":
        require(cache.dtype == query.dtype, PLANNED_DTYPE)
    else:
        require(dtype(cache) == "uint8" or (cache_format == "fp8" and dtype(cache) == flash.FP8), PLANNED_DTYPE)
    require(cache.ndim in (2, 3, 4) and cache.shape[-1] == width and cache.numel() > 0, CACHE, stop=True)
    check_aligned(cache)
    page_size = 1
    if cache.ndim > 2:
        token_axis, head_axis = (2, 1) if cache.ndim == 4 and plan.kv_layout == "HND" else (1, 2)
        require(cache.ndim == 3 or cache.shape[head_axis] == 1, CACHE, stop=True)
        require(cache.stride(token_axis) == width, CACHE)
        page_size = cache.shape[token_axis]
    require(cache.stride(-1) == 1, CACHE)
    require(cache.stride(0) % width == 0 and cache.stride(0) >= page_size * width, CACHE, stop=True)
    cache_rows: int = (cache.shape[0] - 1) * (cache.stride(0) // width) + page_size
    require(cache_rows < 2**31 - 1, CACHE)
    return cache_rows


def check_in_use(indices: Array, index_counts: list[int], topk: int, cache_rows: int, has_holes: bool) -> None:
    require(each_between(index_counts, 0, topk), INDICES, stop=True)
    table: Any = values_of(indices)
    indices_in_use = [index for row, count in zip(table, index_counts, strict=False) for index in row[:count]]
    require(each_between(indices_in_use, -1 if has_holes else 0, cache_rows - 1), INDEX)


def check_indices(indices: Array, counts: Array, rows: int, topk: int, cache_rows: int, has_holes: bool) -> None:
    require(indices is not None and counts is not None, INDICES, stop=True)
    require(indices.shape == (rows, topk) and dtype(indices) == "int32" and indices.stride(1) == 1, INDICES, stop=True)
    require(counts.shape == (rows,) and dtype(counts) == "int32" and contiguous(counts), INDICES, stop=True)
    check_in_use(indices, list(values_of(counts)), topk, cache_rows, has_holes)


def check_rotation(query: Array, token_positions: Array, cos_sin_cache: Array) -> None:
    require(token_positions is not None and cos_sin_cache is not None, QUANTISED, stop=True)
    require(on_device(token_positions, cos_sin_cache), flash.ON_DEVICE)
    require(token_positions.shape == query.shape[:-2], QUANTISED, stop=True)
    require(dtype(token_positions) == "int32" and contiguous(token_positions), QUANTISED)
    require(cos_sin_cache.ndim == 2 and cos_sin_cache.shape[1] == 64 and len(cos_sin_cache) > 0, QUANTISED, stop=True)
    require(dtype(cos_sin_cache) == "float32" and contiguous(cos_sin_cache), QUANTISED)
    check_aligned(cos_sin_cache)
    if token_positions.numel() > 0:
        require(int(token_positions.min()) >= 0 and int(token_positions.max()) < len(cos_sin_cache), QUANTISED)


def check_quantised(out: Array | None, out_scale: Array | None, rows: int, plan: Any) -> Any:
    """Both results are stored group by group. Four exponents share an int32."""
    groups = plan.num_output_groups
    channels = plan.num_qo_heads // groups * WIDTH
    is_packed = plan.out_scale_format == "ue8m0"
    columns = channels // plan.output_quant_block_size // (4 if is_packed else 1)
    scale_dtype, padded_rows = "int32" if is_packed else "float32", (rows + 3) // 4 * 4
    if out is not None:
        require(out.shape == (rows, groups, channels) and dtype(out) == flash.FP8, OUTPUT, stop=True)
        require(rows == 0 or (out.stride(2) == 1 and (rows == 1 or out.stride(0) == channels)), OUTPUT)
        if rows > 0 and groups > 1:
            require(out.stride(1) % channels == 0 and out.stride(1) >= rows * channels, OUTPUT)
        check_aligned(out)
    if out_scale is not None:
        require(on_device(out_scale), flash.ON_DEVICE)
        require(out_scale.shape == (rows, groups, columns) and dtype(out_scale) == scale_dtype, OUTPUT)
        require(out_scale.stride() == (1, columns * padded_rows, padded_rows), OUTPUT)
        check_aligned(out_scale)
    return tensor((rows, groups, channels), flash.FP8), tensor((rows, groups, columns), scale_dtype)


@contract_for(f"{HOME}.{WRAPPER}.run", aliases=names("run"))
def run(
    self: Any,
    query: Shaped[Array, "..."],
    kv_cache: Shaped[Array, "..."],
    indices: Array,
    lengths: Array,
    extra_kv_cache: Array | None = None,
    *,
    extra_indices: Array | None = None,
    extra_lengths: Array | None = None,
    qo_indptr: Array | None = None,
    softmax_scale: Any = None,
    output_scale: Any = None,
    kv_cache_scale: Any = None,
    attention_sinks: Array | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    token_positions: Array | None = None,
    cos_sin_cache: Array | None = None,
    out_scale: Array | None = None,
    validate: bool = True,
) -> Any:
    require(on_device(query, kv_cache, indices, lengths, qo_indptr, attention_sinks, out, lse), flash.ON_DEVICE)
    require(not validate or not in_capture(), VALIDATE)
    require(query.ndim in (3, 4), PLANNED_SHAPE, stop=True)
    require(contiguous(query), NOT_CONTIGUOUS)
    check_aligned(query)
    shape = query.shape
    rows = shape[0] if query.ndim == 3 else shape[0] * shape[1]
    if attention_sinks is not None:
        require(attention_sinks.shape == (shape[-2],), SINKS)
        require(dtype(attention_sinks) == "float32" and contiguous(attention_sinks), SINKS)
    if lse is not None:
        require(lse.shape == shape[:-1] and dtype(lse) == "float32" and contiguous(lse), OUTPUT)
        check_aligned(lse)

    plan = planned(self, PLAN)
    require(plan.compile, OPTIONS, stop=True)
    check_query(query, qo_indptr, plan, validate)
    has_holes = not plan.assume_valid_prefix
    cache_rows = check_cache(kv_cache, plan.kv_cache_format, query, plan)
    check_indices(indices, lengths, rows, plan.max_topk, cache_rows, has_holes)
    if plan.max_extra_topk == 0:
        require(extra_indices is None and extra_lengths is None, OPTIONS)
    else:
        require(extra_kv_cache is not None, OPTIONS, stop=True)
    if extra_kv_cache is not None:
        require(on_device(extra_kv_cache, extra_indices, extra_lengths), flash.ON_DEVICE)
        extra_cache_format = extra_format(plan.kv_cache_format, plan.extra_kv_cache_format)
        extra_rows = check_cache(extra_kv_cache, extra_cache_format, query, plan)
        if plan.max_extra_topk > 0:
            check_indices(extra_indices, extra_lengths, rows, plan.max_extra_topk, extra_rows, has_holes)
    require((attention_sinks is not None) == plan.use_attention_sinks, OPTIONS)
    check_override(softmax_scale, plan.softmax_scale)
    check_override(output_scale, plan.output_scale)
    if kv_cache_scale is not None:
        check_override(kv_cache_scale, plan.kv_cache_scale)
        check_cache_scale(kv_cache_scale, plan.kv_cache_format)

    if plan.output_quant_block_size is not None:
        check_rotation(query, token_positions, cos_sin_cache)
        result, scales = check_quantised(out, out_scale, rows, plan)
        return (result, scales, tensor(shape[:-1], "float32")) if plan.return_lse else (result, scales)
    require(token_positions is None and cos_sin_cache is None and out_scale is None, OPTIONS)
    result_shape = (*shape[:-1], WIDTH)
    if out is not None:
        require(out.shape == result_shape and dtype(out) == "bfloat16", OUTPUT)
        require(contiguous(out), NOT_CONTIGUOUS)
        check_aligned(out)
    result = tensor(result_shape, "bfloat16")
    return (result, tensor(shape[:-1], "float32")) if plan.return_lse else result
