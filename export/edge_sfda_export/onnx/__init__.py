"""Tracing a detector into ONNX, and rewriting the graph."""
