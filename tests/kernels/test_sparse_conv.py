import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from emospike.snn.modules import sparse_conv
from emospike.snn.modules.sparse_conv import SparseConv2d

PAIRS = st.tuples(st.integers(1, 5), st.integers(1, 5))


def compare_with_dense(layer, x):
    """Assert that `layer` has `conv2d`'s output and gradients for `x`. Returns whether it ran event-driven."""
    x = x.double().requires_grad_()
    sparse = layer.double()(x)
    dense = torch.nn.functional.conv2d(x, layer.weight, None, layer.stride, layer.padding)
    grad_output = torch.randn_like(dense)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, (x, layer.weight), grad_output)) for y in (sparse, dense)))
    return "ByEvents" in sparse.grad_fn.name()


@given(PAIRS, PAIRS, PAIRS, st.integers(1, 3), st.integers(1, 9), st.sampled_from([64, 128]))
def test_events_give_the_dense_outputs_and_gradients(size, kernel, padding, stride, channels, outputs):
    padding = [pad // 2 for pad in padding]
    assume(all(n + 2 * pad >= side for n, pad, side in zip(size, padding, kernel, strict=True)))
    torch.manual_seed(0)
    x = torch.randn(3, channels, *size)
    x.view(-1)[torch.randperm(x.numel())[x.numel() // 4 :]] = 0
    assert compare_with_dense(SparseConv2d(channels, outputs, kernel, stride, padding), x)


def test_threads_share_the_samples(monkeypatch):
    monkeypatch.setattr(sparse_conv, "MIN_INPUTS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert compare_with_dense(SparseConv2d(4, 64, 3, 1, 1), torch.rand(7, 4, 5, 5) < 0.2)


@pytest.mark.parametrize(("outputs", "density"), [(64, 0.9), (48, 0.1)])
def test_dense_inputs_and_unaligned_widths_use_the_dense_convolution(outputs, density):
    assert not compare_with_dense(SparseConv2d(4, outputs, 3, 2, 1), torch.rand(2, 4, 8, 8) < density)
