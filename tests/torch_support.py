"""Running the same function in eager PyTorch and through tensorglass."""

import torch
from torch.utils._pytree import tree_leaves

import tensorglass as tg
from tensorglass.importers.aten.tensors import array_of, tensor_of


def compiled(function, **options):
    return torch.compile(function, backend="tensorglass", **{"fullgraph": True, **options})


def exported(function, *examples, **options):
    class Wrapper(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return torch.export.export(function if isinstance(function, torch.nn.Module) else Wrapper(), examples, **options)


def run(program, *inputs):
    results = program(*(array_of(x) if isinstance(x, torch.Tensor) else x for x in inputs))
    return [tensor_of(x) for x in (results if isinstance(results, tuple) else [results])]


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), equal_nan=True, **tolerances)


def assert_exports(function, *inputs):
    """By way of text, which must keep everything."""
    text = tg.load(exported(function, *inputs)).text(constants=True)
    assert_same(run(tg.compile(tg.parse(text)), *inputs), function(*inputs))


def with_gradients(function, *inputs):
    """Its results, and the gradients of a sum in which each of their elements has another weight."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = tree_leaves(function(*inputs))
    weights = [torch.arange(1, x.numel() + 1).sin().view(x.shape).to(x) for x in results]
    return results, torch.autograd.grad(results, inputs, weights)
