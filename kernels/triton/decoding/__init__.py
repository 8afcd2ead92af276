"""The kernels of a search: the decode step, the beam update, and the fused parts of a Transformer's step."""
