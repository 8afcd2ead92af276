import torch


def assert_reset_equals_construction(build, monkeypatch):
    """Checks `reset_parameters` after `to_empty`, called parents first and children first.

    Each random fill is replaced by a constant that encodes its distribution, so the values must be equal.
    """
    monkeypatch.setattr(torch.Tensor, "normal_", lambda self, mean=0, std=1, **_: self.fill_(mean + 10 + std))
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, low=0, high=1, **_: self.fill_(low + 3 * high))
    expected = build().state_dict()
    with torch.device("meta"):
        module = build()
    module.to_empty(device="cpu")
    for order in list(module.modules()), list(module.modules())[::-1]:
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.detach().fill_(-77)
        for submodule in order:
            if hasattr(submodule, "reset_parameters"):
                submodule.reset_parameters()
        torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
        assert not any((buffer == -77).any() for buffer in module.buffers())
