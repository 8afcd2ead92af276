"""Random keyword arguments for each op. A function has its op's name, so that tests can look it up with `getattr`."""

import torch


def make_source_mask(sources, length, pattern):
    """Returns a mask [sources,length], or None if `pattern` is None.

    "ragged" pads on the right and "left" on the left. "holes" masks random positions, and the entire last source if
    there are several. "sparse" masks 90% of the positions.
    """
    if pattern is None:
        return None
    if pattern == "left":
        return make_source_mask(sources, length, "ragged").flip(1)
    if pattern == "sparse":
        return torch.rand(sources, length) < 0.1
    if pattern == "ragged":
        return torch.arange(length) < torch.randint(min(length, 1), length + 1, (sources, 1))
    mask = torch.rand(sources, length) < 0.7
    mask[1:][-1:] = False
    return mask


def move_to_device(inputs, device):
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in inputs.items()}


def pointer_attention(
    device, B=3, T=4, S=11, A=24, C=10, K=1, *, coverage_weight=True, coverage=True, values=True, mask="holes"
):
    inputs = {
        "query": torch.randn(B * K, T, A),
        "keys": torch.randn(B, S, A),
        "values": torch.randn(B, S, C) if values else None,
        "score_weight": torch.randn(A) * max(A, 1) ** -0.5,
        "coverage_weight": torch.randn(A) if coverage_weight else None,
        "coverage": torch.rand(B * K, S) * 2 / max(S, 1) if coverage else None,
        "source_mask": make_source_mask(B, S, mask),
    }
    return move_to_device(inputs, device)


def attention_decoder(
    device, B=3, T=4, S=11, A=24, C=10, K=1, D=5, E=6, H=7, *, state=True, lengths=True, mask="holes", **options
):
    """`state` adds the optional initial context and coverage."""
    inputs = {"embedded": torch.randn(B * K, T, D)}
    inputs |= pointer_attention("cpu", B, T, S, A, C, K, coverage=state, mask=mask, **options)
    del inputs["query"]
    inputs |= {"hidden": torch.randn(B * K, H).tanh(), "cell": torch.randn(B * K, H)}
    inputs["context"] = torch.randn(B * K, C) if state else None
    for name, (rows, columns) in {"feed": (E, D + C), "gate": (4 * H, E + H), "query": (A, 2 * H)}.items():
        inputs[f"{name}_weight"] = torch.randn(rows, columns) * max(columns, 1) ** -0.5
        inputs[f"{name}_bias"] = torch.randn(rows) / 2
    inputs["target_lengths"] = torch.randint(T + 1, (B * K,)) if lengths else None
    if lengths:
        inputs["target_lengths"][:1] = T
    return move_to_device(inputs, device)


def make_copy_inputs(B, T, S, V, K, mode, mask):
    """Modes: "gate", "shared" (one softmax), "pointer" (no vocabulary), "vocabulary" (no source)."""
    if mode == "vocabulary":
        return {"copy_scores": None, "source_ids": None}
    return {
        "copy_scores": torch.randn(B * K, T, S) * 2,
        "source_ids": torch.randint(max(V - S // 2, 0), V + (S + 1) // 2 + (S == 0), (B, S)),  # duplicates and OOV ids
        "gate": torch.randn(B * K, T) if mode == "gate" else None,
        "source_mask": make_source_mask(B, S, mask),
    }


def copy_log_probs(device, B=3, T=2, S=11, V=37, K=1, *, mode="gate", mask="holes"):
    inputs = {"logits": None if mode == "pointer" else torch.randn(B * K, T, V) * 2}
    inputs |= make_copy_inputs(B, T, S, V, K, mode, mask)
    return move_to_device(inputs | ({"extended_size": V + S} if mode == "pointer" else {}), device)


def copy_loss(device, B=3, T=5, S=11, V=37, E=20, K=1, *, mode="gate", mask="holes", bias=True, **options):
    vocabulary = mode != "pointer"
    inputs = {
        "hidden": torch.randn(B * K, T, E) if vocabulary else None,
        "weight": torch.randn(V, E) * 2 * max(E, 1) ** -0.5 if vocabulary else None,
        "bias": torch.randn(V) if vocabulary and bias else None,
    }
    inputs |= make_copy_inputs(B, T, S, V, K, mode, mask)

    # Every target has a nonzero probability: half are tokens at valid source positions, and a fifth are ignored.
    targets = torch.randint(V, (B * K, T)) if vocabulary and V else torch.full((B * K, T), -100)
    if mode != "vocabulary" and S:
        positions = torch.randint(S, (B, K * T))
        copied = torch.rand(B, K * T) < (0.5 if vocabulary else 1)
        if mask:
            copied &= inputs["source_mask"].gather(1, positions)
        targets = torch.where(copied, inputs["source_ids"].gather(1, positions), targets.view(B, K * T)).view(B * K, T)
    targets = targets.masked_fill(torch.rand(B * K, T) < 0.2, -100)
    return move_to_device(inputs | {"target_ids": targets} | options, device)


def window_attention(
    device,
    B=3,
    H=2,
    N=21,
    D=8,
    *,
    Hk=None,
    Nq=None,
    L=None,
    radius=3,
    mask="holes",
    global_fraction=0.1,
    sinks=False,
    lengths=None,
    **options,
):
    """`L` adds a relative bias [H,2L+1]. `lengths` packs sequences into one row, and overrides B and N."""
    B, N = (B, N) if lengths is None else (1, sum(lengths))
    Hk, Nq = H if Hk is None else Hk, N if Nq is None else Nq
    inputs = {"q": torch.randn(B, H, Nq, D), "k": torch.randn(B, Hk, N, D), "v": torch.randn(B, Hk, N, D)}
    inputs |= {"radius": radius, "key_mask": make_source_mask(B, N, mask)}
    inputs["global_mask"] = torch.rand(B, N) < global_fraction if global_fraction else None
    if lengths is not None:
        inputs["cu_seqlens"] = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
    if L is not None:
        inputs["relative_bias"] = torch.randn(H, 2 * L + 1)
    if sinks:
        inputs["sinks"] = torch.randn(H)
    return move_to_device(inputs | options, device)


def segment_attention(device, B=3, H=2, N=21, M=5, D=8, *, Hk=None, mask="holes", **options):
    Hk = H if Hk is None else Hk
    inputs = {"q": torch.randn(B, H, N, D), "k": torch.randn(B, Hk, M, D), "v": torch.randn(B, Hk, M, D)}
    inputs["key_mask"], inputs["query_mask"] = make_source_mask(B, M, mask), make_source_mask(B, N, mask and "ragged")
    return move_to_device(inputs | options, device)


def segment_pool(device, B=3, N=21, E=10, *, kernel_size=6, stride=4, importance=True, mask="holes"):
    inputs = {"tokens": torch.randn(B, N, E), "kernel_size": kernel_size, "stride": stride}
    inputs |= {"importance": torch.randn(B, N) if importance else None, "mask": make_source_mask(B, N, mask)}
    return move_to_device(inputs, device)


def indexed_attention(device, B=3, K=1, H=2, D=8, L=11, P=20, bias=False, **options):
    inputs = {"q": torch.randn(B * K, H, D), "k": torch.randn(P, H, D), "v": torch.randn(P, H, D)}
    inputs["index"] = torch.randint(max(P, 1), (B, L)).where(make_source_mask(B, L, "holes") & (P > 0), -1)
    if bias:
        inputs["bias"] = torch.randn(L, H).T
    return move_to_device(inputs | options, device)


def lstm(device, D=2, B=3, T=5, E=6, H=7, *, mask="holes"):
    inputs = {"inputs": torch.randn(B, T, E), "weight": torch.randn(D, 4 * H, E + H) * (E + H) ** -0.5}
    inputs |= {"bias": torch.randn(D, 4 * H), "hidden": torch.randn(D, B, H), "cell": torch.randn(D, B, H)}
    return move_to_device(inputs | {"mask": make_source_mask(B, T, mask)}, device)
