"""Makes the operators work with PyTorch's tools: torch.func, DTensor, ONNX export and the FLOP counter."""
