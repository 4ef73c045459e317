"""The ops of ONNX and PyTorch. They stay themselves in a module, and are expanded to primitives to be run."""
