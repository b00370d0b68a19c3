"""The backend of `torch.compile`, to which PyTorch's tracer, Dynamo, hands the graphs that it finds."""
