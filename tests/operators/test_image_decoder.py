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


def encode(pixels, format_="PNG"):
    file = BytesIO()
    Image.fromarray(pixels).save(file, format_)
    return np.frombuffer(file.getvalue(), np.uint8)


def test_channels_are_converted(library):
    with_alpha, grey = np.dstack([PIXELS, PIXELS[..., 0]]), PIXELS[..., 0]
    y = library.run("ImageDecoder", encode(with_alpha), pixel_format="BGR")
    assert_matches(y, PIXELS[..., ::-1])
    assert_matches(library.run("ImageDecoder", encode(grey)), np.dstack([grey] * 3))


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
    ],
)
def test_what_is_no_image_gives_an_empty_one_and_says_why(stream, reason):
    with pytest.warns(RuntimeWarning, match=reason):
        assert_matches(aa.ops.ImageDecoder(stream), np.zeros((0, 0, 3), np.uint8))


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
