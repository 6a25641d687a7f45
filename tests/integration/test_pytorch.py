"""With ``layout="NCHW"``, PyTorch's weights and arguments give PyTorch's values and gradients."""

import random

import jax
import pytest

import jconv
from tests.support.helpers import assert_trees_close, make_normal_arrays, make_seeds

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.integration

PADDING_MODES = ["zeros", "reflect", "replicate", "circular"]


def assert_matches_pytorch(jconv_function, torch_function, args):
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in args]
    torch_output = torch_function(*tensors)
    (dy,) = make_normal_arrays(torch_output.shape, seed=1)
    torch_grads = torch.autograd.grad(torch_output, tensors, torch.tensor(dy))
    expected = [tensor.detach().float().numpy() for tensor in (torch_output, *torch_grads)]

    @jax.jit
    def compute_output_and_grads(dy, *args):
        y, vjp = jax.vjp(jconv_function, *args)
        return [y, *vjp(dy)]

    assert_trees_close(compute_output_and_grads(dy, *args), expected, 1e-5)


def generate_sizes(rng, rank, low, high):
    return [rng.randint(low, high) for _ in range(rank)]


def generate_options(rng, rank, seed):
    return {
        "stride": generate_sizes(rng, rank, 1, 3),
        "padding": generate_sizes(rng, rank, 0, 2),
        "dilation": generate_sizes(rng, rank, 1, 2),
        "groups": [1, 2, 5][(seed + seed // 3) % 3],  # consecutive seeds cover each value
    }


@pytest.mark.parametrize("seed", make_seeds(4, 24))
def test_conv_matches_pytorch(seed):
    rng, rank = random.Random(seed), seed % 3 + 1
    options = generate_options(rng, rank, seed) | {"padding_mode": PADDING_MODES[seed % 4]}
    in_channels = options["groups"] * rng.choice([1, 3])
    out_channels = options["groups"] * rng.choice([1, 2, 4])
    kernel_size = generate_sizes(rng, rank, 1, 4)
    layer = getattr(torch.nn, f"Conv{rank}d")(in_channels, out_channels, kernel_size, **options)
    x_shape = (2, in_channels, *generate_sizes(rng, rank, 7, 9))
    assert_matches_pytorch(
        lambda *args: jconv.conv(*args, **options, layout="channels_first"),
        lambda x, w, bias: torch.func.functional_call(layer, {"weight": w, "bias": bias}, x),
        make_normal_arrays(x_shape, layer.weight.shape, (out_channels,)),
    )


@pytest.mark.parametrize("seed", make_seeds(3, 36))
def test_conv_transpose_matches_pytorch(seed):
    rng, rank = random.Random(seed), seed % 3 + 1
    options = generate_options(rng, rank, seed)
    output_padding_limits = map(max, options["stride"], options["dilation"])
    options["output_padding"] = [rng.randrange(limit) for limit in output_padding_limits]
    in_channels, group_out_channels = options["groups"] * rng.choice([1, 3]), rng.choice([1, 2])
    x_shape = (2, in_channels, *generate_sizes(rng, rank, 5, 6))
    w_shape = (in_channels, group_out_channels, *generate_sizes(rng, rank, 1, 4))
    torch_function = getattr(torch.nn.functional, f"conv_transpose{rank}d")
    assert_matches_pytorch(
        lambda *args: jconv.conv_transpose(*args, **options, layout="channels_first"),
        lambda *args: torch_function(*args, **options),
        make_normal_arrays(x_shape, w_shape, (options["groups"] * group_out_channels,)),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding_matches_pytorch(padding):
    assert_matches_pytorch(
        lambda *args: jconv.conv(*args, padding=padding, dilation=(1, 3), layout="NCHW"),
        lambda *args: torch.nn.functional.conv2d(*args, padding=padding, dilation=(1, 3)),
        make_normal_arrays((2, 3, 8, 9), (5, 3, 4, 2)),
    )
