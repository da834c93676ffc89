"""ImageDecoder, through Pillow."""

from __future__ import annotations

from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import DispatchError, InvalidArgumentError, LimitError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._checks import check_choice, check_shape
from onnx_aa.kernels._kernel import kernel

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
"""Those of the specification. Some of Pillow's others start external programs."""
_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@kernel("ImageDecoder", since=20, host_only="it decodes an image file", data_dependent=True)
def image_decoder(ctx: Context, encoded_stream: Array, pixel_format: str) -> HostArray:
    """The bytes of an image file as pixels [height, width, channels], in RGB, BGR or grey.

    The formats are BMP, JPEG, JPEG 2000, TIFF, PNG, WebP and the portable pixmaps. Alpha is
    dropped, and 16 bits keep their top 8. Bytes that are no image are refused.
    """
    check_choice("pixel_format", pixel_format, _CHANNELS)
    check_shape("encoded_stream", encoded_stream, ["bytes"])
    try:
        import PIL.Image
    except ImportError as error:
        raise DispatchError(
            'it needs Pillow, which is not installed. Run `pip install "onnx-aa[image]"`.'
        ) from error

    channels = _CHANNELS[pixel_format]
    try:
        with PIL.Image.open(BytesIO(encoded_stream.tobytes()), formats=_FORMATS) as image:
            pixels: HostArray = ctx.xp.empty((image.height, image.width, channels), dtype=np.uint8)
            decoded = np.asarray(_to_8_bits(image).convert("L" if channels == 1 else "RGB"))
    except PIL.Image.DecompressionBombError as error:
        raise LimitError(
            f"{error} If that size is intended, raise `PIL.Image.MAX_IMAGE_PIXELS`."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        is_unknown = isinstance(error, PIL.UnidentifiedImageError)
        reason = f"they are none of {', '.join(_FORMATS)}" if is_unknown else error
        # ONNX asks for an empty image, which later nodes would turn into a wrong answer.
        raise InvalidArgumentError(
            f"cannot decode these {encoded_stream.size:,} bytes: {reason}. Feed the whole content "
            "of an image file."
        ) from error
    decoded = np.atleast_3d(decoded)
    pixels = pixels.reshape(decoded.shape)  # Pillow may turn a TIFF by its orientation.
    pixels[...] = decoded[:, :, ::-1] if pixel_format == "BGR" else decoded
    return pixels


def _to_8_bits(image: Image) -> Image:
    """Pillow would clip wider grey to 255. Of 16 bits this keeps the top 8, as for colour."""
    import PIL.Image

    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise OSError("their samples are signed, floats or 32 bits wide, and have no agreed white")
    return image.convert("RGBA") if image.mode == "P" else image  # A palette may hold alpha.
