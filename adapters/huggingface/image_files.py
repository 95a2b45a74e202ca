"""From an image file to the pixels that a person sees in it."""

from __future__ import annotations

import io
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from logprobe.contract import RequestError

MOST_PIXELS = 64_000_000
MOST_PIXELS_TOGETHER = 800_000_000
"""Of one prompt's images: 64 photos of 12 megapixels."""
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
"""Pillow knows many more, some of which it reads by starting another program."""


def check_pixels(files: Iterable[bytes]) -> None:
    """Reads the headers alone, since a small file can take seconds to decode."""
    pixels = 0
    for data in files:
        with suppress(Exception):  # `decode` says what is wrong with this one
            width, height = Image.open(io.BytesIO(data), formats=_FORMATS).size
            pixels += min(width * height, MOST_PIXELS)
    if pixels > MOST_PIXELS_TOGETHER:
        raise RequestError(
            f"The images have {pixels:,} pixels together, and at most {MOST_PIXELS_TOGETHER:,} "
            "are read for one prompt. Scale them down.",
            param="prompt",
            code="image_too_large",
        )


def decode(data: bytes) -> Image.Image:
    """An upright RGB image on white. Raises a `RequestError` whose message lacks a subject."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:  # only the header has been read so far
            raise Image.DecompressionBombError
        # The further frames of a camera's JPEG are previews and depth maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise RequestError("is animated: send one frame", code="invalid_image")
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        message = f"has more than {MOST_PIXELS:,} pixels"
        raise RequestError(message, code="image_too_large") from None
    except UnidentifiedImageError:
        message = "is not a PNG, JPEG, WebP, GIF or BMP file"
        raise RequestError(message, code="invalid_image_format") from None
    except Exception as error:  # decoders raise all kinds on a broken file
        raise RequestError("is damaged or cut short", code="invalid_image") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, which leaves a white page.
        levels = np.asarray(image)
        grey = np.where(levels == image.info.get("transparency", -1), 255, levels >> 8)
        return Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        if inks.profile.xcolor_space == "CMYK":
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert("RGB")
