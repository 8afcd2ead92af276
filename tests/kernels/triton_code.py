"""Rules for the compiled code of the Triton kernels, shared by the compilation tests and the tuner."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

MAX_SHARED_KIB = {
    80: 163,
    86: 99,
    87: 163,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    120: 99,
    121: 99,
}  # for each thread block
VOCABULARY_GEMMS = {"_compute_logit_tiles", "_compute_hidden_grad", "_compute_weight_grad"}
ATTENTION_KERNELS = {"_compute_attention", "_compute_attention_grad_q", "_compute_attention_grad_kv"}
TANH_KERNELS = {
    "_compute_pointer_scores",
    "_compute_pointer_query_grad",
    "_compute_pointer_keys_grad",
    "_compute_decoder_scores",
    "_compute_decoder_query_grad",
}
DECODER_GEMMS = {
    "_compute_decoder_cell",
    "_compute_decoder_query",
    "_compute_decoder_gates_grad",
    "_compute_decoder_inputs_grad",
}
# These kernels stream an input, so they must use 16-byte loads at aligned sizes.
STREAMING_KERNELS = TANH_KERNELS | {
    "_compute_log_probs",
    "_compute_log_probs_grads",
    "_reduce_hidden_grad",
    "_pool_segments",
    "_compute_pool_weights_grad",
    "_compute_pool_tokens_grad",
}
STREAMING_KERNELS |= DECODER_GEMMS | {"_compute_decoder_attention_grad"}
ID_CHECKING_KERNELS = {"_compute_row_losses", "_compute_log_probs"}
# These have no launch configuration that depends on the architecture, and are compiled for sm_90 only.
SM_90_ONLY_KERNELS = {"_reduce_attention_grad_kv", "_merge_attention_outputs", "_build_sequence_bounds", "_fill_zeros"}
# The kernel that each name in tuning.json configures.
TUNED_KERNELS = {
    "attend": "_compute_attention",
    "grad_q": "_compute_attention_grad_q",
    "grad_kv": "_compute_attention_grad_kv",
    "exponentiate": "_compute_logit_tiles",
    "hidden_grad": "_compute_hidden_grad",
    "weight_grad": "_compute_weight_grad",
    "scan": "_scan_pointer_steps",
    "score_tiles": "_compute_pointer_scores",
    "query_grad": "_compute_pointer_query_grad",
    "keys_grad": "_compute_pointer_keys_grad",
    "attend_indexed": "_compute_indexed_attention",
    "decoder_cell": "_compute_decoder_cell",
    "decoder_query": "_compute_decoder_query",
    "decoder_scores": "_compute_decoder_scores",
    "decoder_attention_grad": "_compute_decoder_attention_grad",
    "decoder_query_grad": "_compute_decoder_query_grad",
    "decoder_gates_grad": "_compute_decoder_gates_grad",
    "decoder_inputs_grad": "_compute_decoder_inputs_grad",
}
FEATURES = {
    "wgmma": r"wgmma",
    "cp.async": r"cp\.async\.cg",  # the 16-byte form
    "tanh.approx": r"tanh\.approx",
    "2-byte loads": r"ld\.global\.b16",
    "16-byte loads": r"ld\.global\.v4\.b32",
    "asserts": r"__assertfail",
}


def list_kernel_names():
    """Returns the name of every function that the backend's source passes to a launch."""
    source = "".join(path.read_text() for path in (Path(__file__).parents[2] / "kernels" / "triton").rglob("*.py"))
    return set(re.findall(r"(?:launch_kernel|bind_launch|_launch_rows)\(\s*(_\w+),", source))


def _run_on_cubin(kernel, *command):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.run([*command, cubin.name], capture_output=True, text=True, check=True).stdout


def _disassemble(kernel):
    return _run_on_cubin(kernel, triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow")


def _is_serialized(kernel):
    """Returns whether ptxas waits for each `wgmma` before the next, as it does if it cannot track an accumulator."""
    code = _disassemble(kernel)
    return code.count("DEPBAR.LE gsb0, 0x0") >= code.count("HGMMA")


def _spills_in_gemm_loop(kernel):
    """Returns whether the shortest loop that holds a `wgmma` accesses local memory."""
    code = _disassemble(kernel)
    loops = [code[code.index(f"{jump[1]}:") : jump.end()] for jump in re.finditer(r"BRA.*`\((\.L\w+)\)", code)]
    return bool(re.search(r"\b(LDL|STL)", min((loop for loop in loops if "HGMMA" in loop), key=len, default=code)))


def describe_variant(kernel, dtype, head_width, aligned):
    """Returns the resource usage and the instruction features of a compiled kernel."""
    usage = _run_on_cubin(kernel, triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    features = [name for name, pattern in FEATURES.items() if re.search(pattern, kernel.asm["ptx"])]
    is_half_gemm = kernel.name in VOCABULARY_GEMMS | ATTENTION_KERNELS and dtype.itemsize == 2
    return {
        "kernel": kernel.name,
        "dtype": str(dtype),
        "head_width": head_width,
        "aligned": aligned,
        "warps": kernel.metadata.num_warps,
        "registers": int(registers),
        "stack": int(stack),
        "spills_in_loop": int(stack) > 0 and _spills_in_gemm_loop(kernel),
        "shared": kernel.metadata.shared,
        "dot_rows": max(map(int, re.findall(r"tt\.dot .*-> tensor<(\d+)x", kernel.asm["ttir"])), default=0),
        "serialized": is_half_gemm and "wgmma" in features and _is_serialized(kernel),
        "features": features,
    }


def find_rule_violations(variant, architecture):
    """Returns the names of the rules that a result of `describe_variant` violates."""
    kernel, features, is_half = variant["kernel"], variant["features"], variant["dtype"] != "torch.float32"
    # With tf32x3, every tiling spills for float32 heads of width 65 to 128.
    allowed_stack = 512 if not is_half and 64 < variant["head_width"] <= 128 else 0
    if kernel == "_compute_attention_grad_kv" and not variant["spills_in_loop"]:
        allowed_stack = max(allowed_stack, 64)  # the price of a third program on each SM
    rules = {
        "shared memory fits": variant["shared"] <= 1024 * MAX_SHARED_KIB[architecture],
        "no register spills": variant["stack"] <= allowed_stack,
    }
    if architecture == 90:
        rules["a GEMM of 64 rows uses wgmma"] = ("wgmma" in features) == (variant["dot_rows"] >= 64)
        rules["wgmma is not serialized"] = not variant["serialized"]
        rules["float32 has an exact tanh"] = is_half or "tanh.approx" not in features
        if kernel in VOCABULARY_GEMMS or (kernel in ATTENTION_KERNELS and is_half):  # at any size
            rules["loads are pipelined"] = "cp.async" in features and "2-byte loads" not in features
            rules["tiles are large enough for wgmma"] = "wgmma" in features or variant["head_width"] > 128
        if kernel in TANH_KERNELS and is_half:
            rules["half precision uses tanh.approx"] = "tanh.approx" in features
        if kernel in STREAMING_KERNELS and variant["aligned"]:
            rules["loads are 16 bytes wide"] = "16-byte loads" in features or "cp.async" in features
        if kernel in ID_CHECKING_KERNELS and variant["aligned"]:
            rules["ids are checked"] = "asserts" in features
    return [rule for rule, is_satisfied in rules.items() if not is_satisfied]
