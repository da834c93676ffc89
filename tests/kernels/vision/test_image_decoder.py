"""ImageDecoder."""

import sys
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import onnx_aa as aa
from tests.oracles import one_node_model
from tests.support import assert_matches

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)


def encode(pixels, format_="PNG", **options):
    file = BytesIO()
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image.save(file, format_, **options)
    return np.frombuffer(file.getvalue(), np.uint8)


def test_channels_are_converted(library):
    with_alpha, grey = np.dstack([PIXELS, PIXELS[..., 0]]), PIXELS[..., 0]
    y = library.run("ImageDecoder", encode(with_alpha), pixel_format="BGR")
    assert_matches(y, PIXELS[..., ::-1])
    assert_matches(library.run("ImageDecoder", encode(grey)), np.dstack([grey] * 3))


@pytest.mark.filterwarnings("error")
def test_palettes_and_inks_become_colours():
    indexed = Image.frombytes("P", (2, 1), bytes([1, 0]))
    indexed.putpalette([10, 20, 30, 40, 50, 60])
    y = aa.ops.ImageDecoder(encode(indexed, transparency=bytes([7, 9])))
    assert_matches(y, np.uint8([[[40, 50, 60], [10, 20, 30]]]))
    for format_ in ("JPEG", "TIFF"):
        cyan = encode(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), format_)
        assert_matches(aa.ops.ImageDecoder(cyan), np.uint8([[[0, 255, 255]]]))


@pytest.mark.parametrize("format_", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled(format_):
    stream = encode(np.uint16([[0, 257 * 100, 65535]]), format_)
    y = aa.ops.ImageDecoder(stream, pixel_format="Grayscale")
    assert_matches(y, np.uint8([[[0], [100], [255]]]))


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (np.uint8([]), "none of BMP"),
        (encode(PIXELS, "GIF"), "none of BMP"),
        (encode(PIXELS)[:500], "truncated"),
        (encode(PIXELS, "JPEG")[:-30], "truncated"),
        (encode(np.float32([[0.5]]), "TIFF"), "no agreed white"),
        (encode(np.int32([[1000]]), "TIFF"), "no agreed white"),
    ],
    ids=["empty", "gif", "short png", "short jpeg", "floats", "32 bits"],
)
def test_what_cannot_be_decoded_is_refused(stream, reason):
    with pytest.raises(aa.InvalidArgumentError, match=reason):
        aa.ops.ImageDecoder(stream)


def test_size_is_refused_from_the_header(monkeypatch):
    model, feeds = one_node_model("ImageDecoder", encode(PIXELS)[:100], opset=20)
    with pytest.raises(aa.LimitError, match=r"\[20, 30, 3\]"):
        aa.Session(model, limits=aa.Limits(max_tensor_bytes=1000)).run(None, feeds)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(aa.LimitError, match="MAX_IMAGE_PIXELS"):
        aa.Session(model).run(None, feeds)


def test_missing_pillow_names_the_extra(monkeypatch):
    stream = encode(PIXELS)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(aa.DispatchError, match=r"onnx-aa\[image\]"):
        aa.ops.ImageDecoder(stream)
