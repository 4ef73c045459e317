"""Reading the `.pt2` archives of `torch.export.save` without running code from them.

`torch.export.load` unpickles parts of an archive, loads its shared libraries, evaluates its size expressions, imports
the modules that it names, and splices its names into Python source. So we read the archive ourselves, and PyTorch sees
only a graph in which every value has been checked.
"""
