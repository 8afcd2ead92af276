"""Copies of a tensor with the same values and non-contiguous strides."""

import torch


def reverse_strides(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def double_strides(tensor):
    return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]


def offset_rows(tensor):
    return torch.cat([tensor[..., :1], tensor], -1)[..., 1:] if tensor.dim() else tensor
