"""The way in from PyTorch, for the extra `torch`. All goes through `torch.onnx`, so there is only one importer."""
