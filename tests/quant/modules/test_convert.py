"""`quant.quantize` on linear layers, as users have them."""

import copy
import gc
import io
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import quant
from quant.errors import BackendError, InputError, ModelError
from quant.modules.linear import QuantizedLinear


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual - expected).detach().float().norm() / expected.detach().float().norm())


def quantized_names(module):
    return [name for name, part in module.named_modules() if isinstance(part, QuantizedLinear)]


def mlp():
    return nn.Sequential(nn.Linear(70, 33), nn.LayerNorm(33), nn.GELU(), nn.Linear(33, 5, False))


def test_importing_quant_does_not_import_torch():
    code = "import quant, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize("backend", ["auto", "onednn", "reference"])
@pytest.mark.parametrize(("scheme", "bound"), [("w8", 0.01), ("w8a8", 0.03), ("w4a8", 0.12)])
def test_a_bare_layer_is_rounded_and_the_original_is_untouched(backend, scheme, bound):
    layer, x = nn.Linear(250, 190), torch.randn(2, 7, 250)
    expected = layer(x)
    result = quant.quantize(layer, scheme, backend=backend)
    assert 1e-4 < error(result(x), expected) < bound
    assert isinstance(result, nn.Linear)
    assert (
        sum(tensor.nbytes for tensor in result.state_dict().values()) < 0.35 * layer.weight.nbytes
    )
    assert torch.equal(layer(x), expected)
    assert layer.training and layer.weight.requires_grad


def test_torch_is_left_as_it_was():
    module, threads = mlp(), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        random = torch.get_rng_state()
        assert quant.quantize(module, inplace=True) is module
        assert torch.get_num_threads() == threads + 1
        assert torch.equal(torch.get_rng_state(), random)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_floats_before_and_after(dtype):
    module, x = mlp().to(dtype), torch.randn(9, 70, dtype=dtype)
    assert error(quant.quantize(module)(x), module(x)) < 0.05
    late = quant.quantize(copy.deepcopy(module).float(), backend="reference").to(dtype)
    assert error(late(x), module(x)) < 0.05
    assert late[0].weight.dtype == dtype


def test_inputs_of_any_layout():
    module = quant.quantize(mlp())
    x = torch.randn(70, 6, requires_grad=True).T
    assert torch.equal(module(x), module(x.contiguous()))
    assert torch.equal(module(x[0]), module(x)[0])
    assert module(torch.empty(2, 0, 70)).shape == (2, 0, 5)
    for wrong in (torch.ones(2, 71), torch.ones(2, 70, dtype=torch.int64)):
        with pytest.raises(InputError, match=r"takes floats \[..., 70\]"):
            module(wrong)


def test_shared_layers_hooks_and_tied_tables_survive():
    shared, table, head = nn.Linear(64, 64), nn.Embedding(20, 64), nn.Linear(64, 20, bias=False)
    head.weight = table.weight
    shared.register_forward_hook(lambda module, inputs, output: output * 2)
    module, ids = nn.Sequential(table, shared, nn.ReLU(), shared, head), torch.arange(20)
    result = quant.quantize(module)
    assert result[1] is result[3]
    assert quantized_names(result) == ["1", "4"]
    assert error(result(ids), module(ids)) < 0.05
    assert torch.equal(result[0].weight, table.weight)
    assert result[0].weight.data_ptr() != table.weight.data_ptr()


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.extra = nn.Linear(64, 64)

    def forward(self, x):
        return super().forward(x) + self.extra(x)


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


def test_subclasses_keep_their_meaning(caplog):
    pruned = prune.l1_unstructured(nn.Linear(64, 64), "weight", 0.5)
    normed = parametrizations.weight_norm(nn.Linear(64, 64))
    module, x = nn.Sequential(Adapted(), Masked(64, 64), pruned, normed), torch.randn(4, 64)
    result = quant.quantize(module)
    assert quantized_names(result) == ["0", "0.extra", "3"]
    assert isinstance(result[0], Adapted)
    assert "Left in float, as they use their weights their own way: 1, 2" in caplog.text
    assert error(result(x), module(x)) < 0.05


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 40)

    def forward(self, x):
        x = x.to(self.layer.weight.device, self.layer.weight.dtype)
        return self.layer(x) @ self.layer.weight + F.linear(x, self.layer.weight).sum(-1, True)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_code_that_reads_weights(scheme, monkeypatch):
    module, x = ReadsWeights(), torch.randn(3, 64, dtype=torch.float64)
    result = quant.quantize(module, scheme)
    assert error(result(x), module(x)) < (0.03 if scheme == "w8a8" else 0.2)
    compiled = torch.compile(result, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), result(x))
    monkeypatch.setattr(result.layer.kernel, "forward", None)  # These compute nothing.
    assert result.layer.weight.shape == result.layer.weight.size() == (40, 64)
    assert result.layer.weight.dtype == next(result.parameters()).dtype == torch.float32


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_whole_transformers_models(family):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    sizes |= {"intermediate_size": 64, "d_ff": 64, "bos_token_id": 0, "eos_token_id": 1}
    sizes |= {"num_decoder_layers": 1}
    config = transformers.AutoConfig.for_model(family, decoder_start_token_id=0, **sizes)
    task = "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM"
    model = getattr(transformers, task).from_config(config).eval()
    ids = torch.randint(2, 50, (2, 9))
    result = quant.quantize(model)
    assert error(result(ids, labels=ids).logits, model(ids, labels=ids).logits) < 0.06
    matrices = [name for name, each in result.named_parameters() if each.dim() == 2]
    assert all(isinstance(result.get_submodule(name[:-7]), nn.Embedding) for name in matrices)
    assert result.dtype == torch.float32
    assert len(result.generate(ids, max_new_tokens=2)) == 2


@pytest.mark.parametrize("backend", ["native", "onednn", "reference"])
def test_copies_and_state_dicts_outlive_the_original(backend):
    module, x = quant.quantize(mlp(), backend=backend), torch.randn(3, 70)
    expected, file = module(x), io.BytesIO()
    torch.save(module.state_dict(), file)
    copied, other = copy.deepcopy(module), quant.quantize(mlp(), backend=backend)
    del module
    gc.collect()
    assert not torch.equal(other(x), expected)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(other(x), expected)
    assert torch.equal(copied(x), expected)
    with pytest.raises(ModelError, match=r"holds w8a8 on .* but the module runs w8 on"):
        quant.quantize(mlp(), "w8", backend=backend).load_state_dict(other.state_dict())


def test_a_pickled_module_runs_in_another_process(tmp_path):
    module, x = quant.quantize(nn.TransformerEncoderLayer(16, 2, 32)), torch.randn(3, 16)
    torch.save((module, x, module(x)), tmp_path / "saved")
    code = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False)"
    command = [sys.executable, "-c", f"{code}; assert m(x).allclose(y)", tmp_path / "saved"]
    subprocess.run(command, check=True, timeout=300)


def test_skip_patterns_name_layers_or_what_holds_them():
    module = nn.ModuleDict({"body": mlp(), "head": nn.Linear(5, 2)})
    assert quantized_names(quant.quantize(module, skip="body")) == ["head"]
    assert quantized_names(quant.quantize(module, skip=["*.3", "head"])) == ["body.0"]
    assert quantized_names(quant.quantize(module, "none")) == []
    twice = quant.quantize(quant.quantize(module, skip="body"))
    assert quantized_names(twice) == ["body.0", "body.3", "head"]


def test_refusals_name_their_cause():
    with pytest.raises(ModelError, match=r"'haed' matches no layer. Names are like '0', '3'"):
        quant.quantize(mlp(), skip="haed")
    with pytest.raises(ValueError, match="'int8'; use one of w8a8"):
        quant.quantize(mlp(), "int8")
    with pytest.raises(TypeError, match="not a dict"):
        quant.quantize({})
    for empty in (nn.LazyLinear(3), nn.Linear(3, 3, device="meta")):
        with pytest.raises(ModelError, match="weight has no values yet"):
            quant.quantize(empty)
    with pytest.raises(ModelError, match="TorchScript"):
        quant.quantize(torch.jit.script(nn.Linear(3, 3)))
    with pytest.raises(BackendError, match="cannot move to meta"):
        quant.quantize(mlp()).to("meta")
    module = mlp()
    module[3].weight.data[0, 0] = torch.nan
    with pytest.raises(ModelError, match=r"^3: .*NaN"):
        quant.quantize(module)
    module.lock = threading.Lock()
    with pytest.raises(ModelError, match=r"cannot be copied .* Pass inplace=True"):
        quant.quantize(module)
