"""From a module to a graph of PyTorch operators, by torch.export or TorchScript."""
