"""Turns ONNX of any opset into core operators."""
