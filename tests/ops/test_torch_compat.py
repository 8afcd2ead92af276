"""Private torch APIs are confined to torch_compat.py and the kernels, and the installed torch has all of them."""

import functools
import re

import pytest
import torch

from summ_ops.ops import torch_compat
from tests.support.process import ROOT, run_python

PRIVATE_SYMBOL = re.compile(r"\b(?:torch|forward_ad|module_globals)(?:\.\w+)*\._[a-zA-Z][\w.]*")
# A CPU-only build of torch lacks this symbol.
OPTIONAL_SYMBOLS = () if torch.version.cuda else ("torch._C._cuda_getCurrentRawStream",)


def find_private_symbols(*directories):
    """Maps each source file that uses a private torch symbol to those symbols."""
    paths = [path for directory in directories for path in (ROOT / directory).rglob("*.py")]
    symbols = {path.relative_to(ROOT).as_posix(): PRIVATE_SYMBOL.findall(path.read_text()) for path in paths}
    return {name: matches for name, matches in symbols.items() if matches}


def test_only_torch_compat_and_the_kernels_use_private_symbols():
    assert list(find_private_symbols("summ_ops", "models", "recipes")) == ["summ_ops/ops/torch_compat.py"]


def test_every_private_symbol_exists():
    assert torch_compat.HAS_BYPASS
    assert torch_compat.is_jit_tracing is torch._C._is_tracing
    assert not torch.version.cuda or torch_compat.get_current_cuda_device is torch._C._cuda_getDevice
    for symbols in find_private_symbols("summ_ops", "kernels").values():
        for symbol in set(symbols).difference(OPTIONAL_SYMBOLS):
            root, *attributes = symbol.split(".")
            functools.reduce(getattr, attributes, getattr(torch_compat, root))

    layer = torch.nn.Linear(1, 1, bias=False)
    assert not torch_compat.has_any_hooks(layer)
    assert [parameter is None for parameter in torch_compat.get_registered_parameters(layer)] == [False, True]
    assert torch_compat.get_tensor_version(torch.zeros(1).add_(1)) == 1


@pytest.mark.slow
def test_a_missing_bypass_symbol_falls_back_to_the_dispatcher():
    result = run_python("""
import torch
get_key_set = torch._C._dispatch_keys
del torch._C._dispatch_keys
import summ_ops
torch._C._dispatch_keys = get_key_set
logits = torch.zeros(1, 1, 2, requires_grad=True)
summ_ops.copy_log_probs(logits, None, None)[0, 0, 0].backward()
print(summ_ops.ops.torch_compat.HAS_BYPASS, logits.grad.flatten().tolist())
""")
    assert result.stdout == "False [0.5, -0.5]\n", result.stderr
