"""What runs under `torch.compile`, behind `torch_backend`."""
