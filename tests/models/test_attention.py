import torch
import transformers as hf

from sigmadepth.models import attention


def test_unfused_bfloat16_attention_matches_fused_float32(monkeypatch):
    torch.manual_seed(0)
    config = hf.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.2
    )
    model = hf.Dinov2Model(config).eval()
    images = torch.rand(3, 3, 56, 70)
    expected = model(images).last_hidden_state
    attention.enable_fast_attention(model)
    torch.testing.assert_close(model(images).last_hidden_state, expected)
    monkeypatch.setattr(attention, "_HAS_AMX", False)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert (model(images).last_hidden_state - expected).norm() < 0.03 * expected.norm()


def test_unfused_bfloat16_gradient_matches_fused_float32(monkeypatch):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 2, 300, 16, requires_grad=True)
    upstream = torch.randn(2, 300, 2, 16)
    (expected,) = torch.autograd.grad(attention.compute_attention(*inputs), inputs, upstream)
    monkeypatch.setattr(attention, "_HAS_AMX", False)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    (actual,) = torch.autograd.grad(
        attention.compute_attention(*inputs.bfloat16()), inputs, upstream.bfloat16()
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()
