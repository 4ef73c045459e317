"""ONNX files: parsing the protobuf, and finding their weights."""
