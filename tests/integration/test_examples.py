"""The programs in examples/."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jconv
from jconv.autotuning import timing

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def examples_on_import_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


@pytest.fixture(autouse=True)
def fake_timer(monkeypatch):
    monkeypatch.setattr(timing, "WALL_TIMER", timing.Timer("fake", lambda function, *args: 10.0))


def test_read_directory_converts_images_and_skips_other_files(tmp_path, capsys):
    import photos

    grey = np.full((50, 60), 51, np.uint8)
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey[:9]).save(tmp_path / "tiny.png")
    (tmp_path / "notes.txt").write_text("not a photograph")
    images = photos.read_directory(tmp_path, 48)
    assert list(images) == ["deep.png", "grey.png", "rgba.png"]
    np.testing.assert_allclose(np.stack(list(images.values())), np.full((3, 50, 60, 3), 0.2))
    assert re.findall(r"Skipped \S*?(\w+\.\w+):", capsys.readouterr().err) == [
        "notes.txt",
        "tiny.png",
    ]


class SmallDenoiser(nnx.Module):
    """A replacement for the U-Net that compiles quickly."""

    def __init__(self, layers, rngs):
        self.conv = layers.Conv(3, 3, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, noisy):
        return noisy - self.conv(noisy - 0.5)


def test_unet_preserves_any_image_size():
    import unet

    def apply_unet(images):
        return unet.UNet(jconv.nnx, nnx.Rngs(0))(images)

    assert jax.eval_shape(apply_unet, np.ones((1, 9, 14, 3), np.float32)).shape == (1, 9, 14, 3)


@pytest.mark.parametrize(
    ("model", "steps"),
    [("small", "400"), pytest.param("unet", "100", marks=pytest.mark.exhaustive)],
)
def test_training_denoises_and_agrees_with_stock_flax(tmp_path, capsys, monkeypatch, model, steps):
    import denoise
    import photos

    if model == "small":
        monkeypatch.setattr(denoise, "UNet", SmallDenoiser)
    monkeypatch.setattr(denoise, "BATCH_SIZE", 2)
    monkeypatch.setattr(denoise, "PATCH_SIZE", 12)
    for name, photo in photos.load_bundled_photos().items():
        photos.save_side_by_side(tmp_path / f"{name}.png", photo[100:141, 100:150])
    denoise.main([str(tmp_path), "--steps", steps, "--output", str(tmp_path / "out.png")])
    output = capsys.readouterr().out
    assert float(re.search(r"\(([+-][\d.]+) dB\)", output)[1]) > 2
    jconv_loss, stock_loss = map(float, re.findall(r"loss ([\d.]+)", output))
    assert jconv_loss == pytest.approx(stock_loss, abs=2e-6)
    with Image.open(tmp_path / "out.png") as image:
        assert image.size == (100, 41)


def test_denoise_rejects_an_empty_directory(tmp_path, capsys):
    import denoise

    with pytest.raises(SystemExit):
        denoise.main([str(tmp_path)])
    assert "has 0 usable photographs" in capsys.readouterr().err


@pytest.mark.parametrize(
    "repository",
    [
        "timm/resnet18.a1_in1k",
        pytest.param("timm/convnext_atto.d2_in1k", marks=pytest.mark.exhaustive),
    ],
)
def test_pretrained_network_classifies_and_agrees_with_stock_flax(capsys, monkeypatch, repository):
    import classify
    import pretrained

    try:
        pretrained.read_config(classify.LABELS_REPOSITORY)
        pretrained.read_config(repository)
    except OSError as error:
        pytest.skip(f"cannot download the network: {error}")
    monkeypatch.setattr(pretrained, "NETWORKS", {repository: pretrained.NETWORKS[repository]})
    with jax.numpy_rank_promotion("allow"):
        classify.main([])
    output = capsys.readouterr().out
    assert f"{repository}: espresso" in output
    assert " ms, stock Flax " in output
    assert float(re.search(r"at most (\S+)", output)[1]) < 1e-4


def test_classify_rejects_a_file_that_is_not_an_image(capsys):
    import classify

    with pytest.raises(SystemExit):
        classify.main([__file__])
    assert "cannot identify image file" in capsys.readouterr().err
