"""PyTorch: the graphs of `torch.compile`, and the files of `torch.export`."""
