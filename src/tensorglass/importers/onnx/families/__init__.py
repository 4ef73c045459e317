"""The definitions of ONNX's ops, in a module for each family. `registry` describes how to write one."""
