"""torch's attention and transformer modules: the same answers, all quantized, in one graph."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import quant
from quant.errors import InputError, ModelError
from quant.execute.runtime import Runtime
from quant.options import LoadOptions
from quant.runners.module import ModuleRunner

WIDTH, HEADS, BATCH, QUERIES, KEYS = 32, 4, 3, 5, 7


def randomized(module):
    """torch starts attention's biases at zero, which would hide their loss."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module.eval()


def as_kind(mask, kind):
    mask[..., 0] = False  # Each query sees something.
    return mask if kind == "bool" else torch.randn(mask.shape).masked_fill(mask, -torch.inf)


@settings(max_examples=80)
@given(
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "batch_first"], st.booleans())
        | {"kdim": st.sampled_from([None, 20]), "vdim": st.sampled_from([None, 12])}
    ),
    call=st.fixed_dictionaries(
        dict.fromkeys(["need_weights", "average_attn_weights"], st.booleans())
    ),
    batched=st.booleans(),
    mask=st.sampled_from([None, "shared", "each head", "causal"]),
    padded=st.booleans(),
    kind=st.sampled_from(["bool", "float"]),
)
def test_attention_in_float_is_torchs_own(options, call, batched, mask, padded, kind):
    stock = randomized(nn.MultiheadAttention(WIDTH, HEADS, 0.5, **options))
    batch = (BATCH,) if batched else ()

    def tokens(count, width):
        return torch.randn(*batch, count, width).movedim(-2, -2 if stock.batch_first else 0)

    inputs = tokens(QUERIES, WIDTH), tokens(KEYS, stock.kdim), tokens(KEYS, stock.vdim)
    if mask == "causal":
        hidden = torch.ones(QUERIES, KEYS, dtype=torch.bool).triu(1)
        call |= {"attn_mask": as_kind(hidden, kind), "is_causal": True}
    elif mask:
        heads = () if mask == "shared" else (HEADS * (BATCH if batched else 1),)
        call["attn_mask"] = as_kind(torch.rand(*heads, QUERIES, KEYS) < 0.4, kind)
    if padded:
        call["key_padding_mask"] = as_kind(torch.rand(*batch, KEYS) < 0.4, kind)
    ours = quant.quantize(stock, "none", backend="reference")
    torch.testing.assert_close(ours(*inputs, **call), stock(*inputs, **call), atol=1e-5, rtol=1e-4)


def test_wrong_masks_are_refused_and_weights_can_be_read():
    stock, x = randomized(nn.MultiheadAttention(WIDTH, HEADS)), torch.randn(QUERIES, 2, WIDTH)
    ours = quant.quantize(stock)
    torch.testing.assert_close(ours.in_proj_weight + 0, stock.in_proj_weight, atol=0.01, rtol=0)
    with pytest.raises(InputError, match=r"attn_mask has the shape \[1, 5\]"):
        ours(x, x, x, attn_mask=torch.zeros(1, QUERIES))
    with pytest.raises(InputError, match="Give that mask too"):
        ours(x, x, x, is_causal=True)


def float_matrices(module):
    return [name for name, parameter in module.named_parameters() if parameter.dim() > 1]


def close(actual, expected):
    return (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize(("batch_first", "grad"), [(True, False), (False, True)])
def test_a_transformer_is_all_quantized_and_one_graph(batch_first, grad):
    stock = randomized(nn.Transformer(WIDTH, HEADS, 1, 1, 48, batch_first=batch_first))
    ours = quant.quantize(stock)
    assert float_matrices(ours) == []
    src, tgt = (
        torch.randn(BATCH, count, WIDTH).movedim(1, int(batch_first)) for count in (KEYS, QUERIES)
    )
    padding = torch.arange(KEYS) >= torch.tensor([[KEYS], [4], [2]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(QUERIES)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(grad):
        assert close(ours(src, tgt, **masks), stock(src, tgt, **masks))
        assert close(compiled(src, tgt, **masks), stock(src, tgt, **masks))
    assert torch.backends.mha.get_fastpath_enabled()


@torch.no_grad()
def test_a_layer_with_skipped_attention_still_leaves_the_float_kernel():
    stock = randomized(nn.TransformerEncoderLayer(WIDTH, HEADS, 48, batch_first=True))
    ours, x = quant.quantize(stock, skip="*.[qk]_proj"), torch.randn(BATCH, KEYS, WIDTH)
    assert float_matrices(ours) == ["self_attn.q_proj.weight", "self_attn.k_proj.weight"]
    assert close(ours(x), stock(x))


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.register_buffer("mask", torch.ones(KEYS, KEYS, dtype=torch.bool).triu(1))

    def forward(self, x, padding):
        y = self.encoder(x, self.mask, padding)
        return {"tokens": y, "nothing": None, "more": [y[:, 0]]}


def test_a_hosted_encoder_compiles_whole():
    stock = randomized(Causal())
    x, padding = torch.randn(2, KEYS, WIDTH), torch.arange(KEYS) >= torch.tensor([[KEYS], [4]])
    expected = stock(x, padding)
    runner = ModuleRunner(stock, Runtime(LoadOptions(backend="native")), [2])
    tokens, first = runner(x, padding)
    assert close(tokens, expected["tokens"])
    assert close(first, expected["more"][0])
    assert float_matrices(stock) == []


class Branches(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


def test_a_graph_break_is_reported_with_the_users_line():
    runner = ModuleRunner(Branches(4, 4), Runtime(LoadOptions(backend="reference")), [1])
    with pytest.raises(ModelError, match=r"test_attention.py:\d+ \(return super.* if x.sum"):
        runner(torch.ones(1, 4))
