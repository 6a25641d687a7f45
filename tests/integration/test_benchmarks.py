"""The benchmarks compare equal computations, and the documentation shows their stored results."""

import json
import re

import jax
import numpy as np
import pytest
from flax import linen

import jconv
from benchmarks import render_docs
from benchmarks.support import networks, results
from jconv.benchmarking import workloads
from tests.support.helpers import assert_trees_close, list_primitives, make_normal_arrays

pytestmark = pytest.mark.integration

# torchvision's counts, and timm's for ConvNeXt without its 1,840 layer scale parameters.
PUBLISHED_PARAMETER_COUNTS = {
    "ResNet-18": 11_689_512,
    "MobileNetV2": 3_504_872,
    "EfficientNet-B0": 5_288_548,
    "RegNetY-400MF": 4_344_144,
    "ConvNeXt-Atto": 3_695_520 - 1_840,
}
FLAX_LAYER_BY_TORCH_LAYER = {
    "Conv2d": "Conv",
    "ConvTranspose2d": "ConvTranspose",
    "Linear": "Dense",
    "BatchNorm2d": "BatchNorm",
    "GroupNorm": "GroupNorm",
    "LayerNorm": "LayerNorm",
    "ChannelLayerNorm": "LayerNorm",
}


class SmallNetwork(networks.FlaxNetwork):
    image_size: int = 8

    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(False)(self.layers.Conv(8, (3, 3), 2, use_bias=False)(x))
        return linen.Dense(4)(linen.relu(x).mean((1, 2)))


def convert_torch_params(torch_model):
    """Return the parameters of ``torch_model`` with Flax's automatic names and its layouts."""
    params = {}
    for module in torch_model.modules():
        if layer_type := FLAX_LAYER_BY_TORCH_LAYER.get(type(module).__name__):
            index = sum(name.startswith(f"{layer_type}_") for name in params)
            weight = module.weight.detach().numpy()
            if weight.ndim == 1:
                layer = {"scale": weight}
            else:
                layer = {"kernel": np.moveaxis(weight, (0, 1), (-1, -2))}
            if module.bias is not None:
                layer["bias"] = module.bias.detach().numpy()
            params[f"{layer_type}_{index}"] = layer
    return params


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    "name",
    [
        name if name == "ConvNeXt-Atto" else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in networks.NETWORKS
    ],
)
def test_flax_and_pytorch_networks_have_the_same_parameters(torch, name):
    from benchmarks.support import torch_networks

    torch_model, model = torch_networks.NETWORKS[name](), networks.NETWORKS[name]()
    torch_params = convert_torch_params(torch_model)
    images = np.ones((1, 32, 32, 3), np.float32)
    # apply() checks the name and shape of each parameter, and traces faster than init().
    logits, _ = jax.eval_shape(
        lambda params: model.apply({"params": params}, images, mutable="batch_stats"), torch_params
    )
    assert logits.shape[-1] in (networks.CLASS_COUNT, networks.SEGMENTATION_CLASS_COUNT)
    count = sum(array.size for array in jax.tree.leaves(torch_params))
    assert count == sum(parameter.numel() for parameter in torch_model.parameters())
    assert count == PUBLISHED_PARAMETER_COUNTS.get(name, count)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", networks.NETWORKS)
def test_flax_and_pytorch_networks_compute_the_same_logits(torch, name):
    from benchmarks.support import torch_networks

    torch.manual_seed(0)
    torch_model, model = torch_networks.NETWORKS[name](), networks.NETWORKS[name]()
    (images,) = make_normal_arrays((4, 64, 64, 3))
    expected = torch_model(torch.tensor(images).movedim(-1, 1)).movedim(1, -1).detach().numpy()
    apply_model = jax.jit(lambda params, x: model.apply({"params": params}, x, mutable=True)[0])
    assert_trees_close(apply_model(convert_torch_params(torch_model), images), expected, 1e-3)


def test_jconv_and_stock_training_steps_agree():
    (images,) = make_normal_arrays((2, 8, 8, 3))
    variables = jax.jit(SmallNetwork().init)(jax.random.key(0), images)
    jconv_step = jax.jit(networks.make_training_step(SmallNetwork(jconv.linen)))
    stock_step = jax.jit(networks.make_training_step(SmallNetwork()))
    loss, updated_variables = jconv_step(variables, images)
    assert "conv_general_dilated" not in list_primitives(jconv_step, variables, images)
    assert_trees_close((loss, updated_variables), stock_step(variables, images))
    assert jconv_step(updated_variables, images)[0] < loss


@pytest.mark.exhaustive
def test_pytorch_layers_have_the_output_shapes_of_the_suite(torch):
    from benchmarks.support import torch_steps

    for workload in workloads.read_workloads(workloads.SUITE_PATH, on_cpu=True):
        with torch.device("meta"):
            y, *_ = torch_steps.make_layer_step(workload, channels_last=False)()
        batch, *expected_size, out_channels = workload.output_shape
        assert y.shape[:2] == (batch, out_channels)
        # Symmetric padding can add one output position on each axis.
        assert set(np.subtract(y.shape[2:], expected_size)) <= {0, 1}


@pytest.mark.exhaustive
def test_network_benchmark_stores_results_that_render(torch, monkeypatch, tmp_path):
    from benchmarks import versus_pytorch
    from benchmarks.support import torch_networks

    monkeypatch.setattr(networks, "NETWORKS", {"small": SmallNetwork})
    monkeypatch.setattr(torch_networks, "NETWORKS", {"small": lambda: torch.nn.Conv2d(3, 4, 3)})
    monkeypatch.setattr(results, "RESULTS_DIRECTORY", tmp_path)
    monkeypatch.setattr(versus_pytorch, "_MAX_SECONDS_PER_STEP", 1e-9)
    versus_pytorch.main(["--only", "networks", "--store"])
    stored = json.loads((tmp_path / "networks.json").read_text("utf-8"))
    assert stored["machine"] and stored["versions"]["jax"] == jax.__version__
    assert set(stored["networks"]["small"]["seconds"]) == {"jconv", "accelerate", "torch"}
    assert "× PyTorch" in render_docs.render_network_speed()
    assert "× stock Flax" not in render_docs.render_network_speed()
    assert "Memory reduction" in render_docs.render_network_cost()


def test_device_run_times_pytorch_in_the_given_dtype(torch, monkeypatch):
    from benchmarks.device import programs, torch_requests
    from benchmarks.support import torch_networks

    def make_network():
        network = torch.nn.Conv2d(3, 4, 3)
        assert network.weight.dtype == torch.bfloat16
        return network

    monkeypatch.setattr(torch_networks, "NETWORKS", {"small": make_network})
    monkeypatch.setattr(torch_requests, "MAX_SECONDS_PER_PROGRAM", 1e-9)
    dtype = np.dtype("bfloat16")
    cells = {"spatial": "6", "cin": "4", "cout": "4", "kernel": "3"}
    layer = programs.LayerProgram(workloads.parse_workload(cells, on_cpu=True), dtype)
    assert torch_requests.is_available("cpu") and not torch_requests.is_available("tpu")
    for program in (layer, programs.NetworkProgram("small", SmallNetwork, 2, dtype)):
        torch_requests.warm_up_program(program, "cpu")
        assert torch_requests.time_program(program, "cpu")["seconds"] > 0
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("page", render_docs.PAGES, ids=lambda page: page.name)
def test_generated_sections_are_up_to_date(page):
    text = page.read_text("utf-8")
    assert render_docs.render_page(text) == text, "run python -m benchmarks.render_docs"


def test_every_table_on_the_performance_page_is_generated():
    text = (render_docs.ROOT / "docs" / "performance.md").read_text("utf-8")
    prose = re.sub(r"<!-- generated: \w+ -->.*?<!-- end -->", "", text, flags=re.DOTALL)
    assert "\n|" in text and "\n|" not in prose
