"""Pretrained models: their files, their conversion to ONNX, and ONNX Runtime sessions."""
