"""Files come out as a person sees them, or are refused."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from logprobe.adapters.huggingface.image_files import check_pixels, decode
from logprobe.contract import RequestError
from support.pictures import file_of, noise

PICTURE = noise(0, (48, 32))


def assert_looks_like(data, expected, within=0):
    seen = decode(data)
    assert (seen.mode, seen.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(seen, float) - np.asarray(expected.convert("RGB"))).mean() <= within


@pytest.mark.parametrize(
    ("kind", "within"), [("PNG", 0), ("BMP", 0), ("JPEG", 8), ("WEBP", 8), ("GIF", 12)]
)
def test_formats(kind, within):
    assert_looks_like(file_of(PICTURE, kind), PICTURE, within)


@pytest.mark.parametrize(
    ("orientation", "stored"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (2, "FLIP_LEFT_RIGHT")]
)
def test_exif_rotation(orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_looks_like(
        file_of(PICTURE.transpose(Image.Transpose[stored]), "JPEG", exif=exif), PICTURE, 8
    )


@pytest.mark.parametrize(
    ("mode", "colour", "options", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), {}, (255, 127, 127)),
        ("LA", (0, 0), {}, (255, 255, 255)),
        ("P", 0, {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("L", 90, {}, (90, 90, 90)),
        ("1", 1, {}, (255, 255, 255)),
        ("I;16", 0x4040, {}, (64, 64, 64)),
        ("CMYK", (0, 255, 255, 0), {"kind": "JPEG", "quality": 100}, (255, 0, 0)),
    ],
)
def test_modes(mode, colour, options, seen):
    assert_looks_like(
        file_of(Image.new(mode, (8, 8), colour), **options), Image.new("RGB", (8, 8), seen), 1
    )


def png_that_claims(width, height):
    """Its pixel data would not decode, so a size error shows that none was tried."""
    data = file_of(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "invalid_image_format"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "invalid_image_format"),
        (file_of(PICTURE, "TIFF"), "invalid_image_format"),
        (file_of(PICTURE)[:-200], "invalid_image"),
        (file_of(PICTURE, "JPEG")[:-100], "invalid_image"),
        (file_of(PICTURE, "GIF", save_all=True, append_images=[noise(1)]), "invalid_image"),
        (png_that_claims(8001, 8000), "image_too_large"),
        (png_that_claims(100_000, 100_000), "image_too_large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, code):
    with pytest.raises(RequestError) as caught:
        decode(data)
    assert caught.value.code == code


def test_the_pixels_of_all_images_are_bounded_before_any_is_decoded():
    file = io.BytesIO()
    Image.new("1", (8000, 8000)).save(file, "PNG")
    header = file.getvalue()[:100]
    check_pixels([header] * 12 + [b"no image"])
    with pytest.raises(RequestError, match="pixels together"):
        check_pixels([header] * 13)
