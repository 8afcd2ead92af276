"""cuDNN's banded attention, which torch does not expose. It needs the package nvidia-cudnn-frontend."""

import functools
import importlib.util

import torch

IS_AVAILABLE = importlib.util.find_spec("cudnn") is not None


@functools.cache
def _get_handle():
    import cudnn

    return cudnn.create_handle()


def _get_handle_on_current_stream():
    import cudnn

    cudnn.set_stream(_get_handle(), torch.cuda.current_stream().cuda_stream)
    return _get_handle()


@functools.cache
def _build_graph(shape, dtype, radius, is_backward):
    """Returns a graph for contiguous tensors, its inputs followed by its outputs, and its workspace."""
    import cudnn

    float32 = cudnn.data_type.FLOAT
    io_type = cudnn.data_type.BFLOAT16 if dtype == torch.bfloat16 else cudnn.data_type.HALF
    graph = cudnn.pygraph("band", io_type, float32, float32, _get_handle_on_current_stream())
    statistics_shape = (*shape[:3], 1)

    def describe(tensor, sizes=shape, data_type=io_type):
        strides = torch.empty(sizes, device="meta").stride()
        return tensor.set_dim(list(sizes)).set_stride(list(strides)).set_data_type(data_type)

    def create_input(*description):
        return describe(graph.tensor([1], [1]), *description)

    # The left bound counts the diagonal, and the right bound does not.
    options = {"attn_scale": shape[3] ** -0.5, "diagonal_band_left_bound": radius + 1}
    options["diagonal_band_right_bound"] = radius
    if is_backward:
        inputs = [*(create_input() for _ in range(5)), create_input(statistics_shape, float32)]
        outputs = [describe(grad.set_output(True)) for grad in graph.sdpa_backward(*inputs, **options)]
    else:
        inputs = [create_input() for _ in "qkv"]
        out, statistics = graph.sdpa(*inputs, generate_stats=True, **options)
        outputs = [describe(out.set_output(True)), describe(statistics.set_output(True), statistics_shape, float32)]
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph, inputs + outputs, torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda")


def _run_graph(tensors, radius, is_backward):
    graph, arguments, workspace = _build_graph(tensors[0].shape, tensors[0].dtype, radius, is_backward)
    graph.execute(dict(zip(arguments, tensors, strict=True)), workspace, handle=_get_handle_on_current_stream())


class _BandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, radius):
        out, statistics = torch.empty_like(q), q.new_empty((*q.shape[:3], 1), dtype=torch.float32)
        _run_graph((q, k, v, out, statistics), radius, is_backward=False)
        ctx.save_for_backward(q, k, v, out, statistics)
        ctx.radius = radius
        return out

    @staticmethod
    def backward(ctx, grad_out):
        q, k, v, out, statistics = ctx.saved_tensors
        grads = [torch.empty_like(q) for _ in "qkv"]
        _run_graph((q, k, v, out, grad_out.contiguous(), statistics, *grads), ctx.radius, is_backward=True)
        return *grads, None


def run_cudnn_band(q, k, v, radius, key_mask):
    assert key_mask is None
    return _BandedAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), radius)
