"""One photo in the forms that people have it in."""

import io
import shutil
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

import fewvit
from fewvit.images.budget import Budget
from fewvit.images.decoding import UnreadableError, encoded, open_image
from fewvit.images.resizing import PADDING, Preprocess
from fewvit.options import Size
from helpers import picture


def reference():
    photo = picture("c").resize((96, 64), Image.Resampling.BICUBIC)
    photo.paste("white", (0, 48, 96, 64))
    return photo


def oriented(orientation, suffix="jpg"):
    def write(photo, folder):
        exif = Image.Exif()
        exif[274] = {6: 8, 8: 6}.get(orientation, orientation)  # The inverse turn.
        photo.info["exif"] = exif.tobytes()
        exif[274] = orientation
        ImageOps.exif_transpose(photo).save(folder / f"photo.{suffix}", exif=exif.tobytes())

    return write


def transparent(photo, folder):
    layer = photo.convert("RGBA")
    layer.paste((0, 0, 255, 0), (0, 48, 96, 64))
    layer.save(folder / "photo.png")


def other_primaries(photo, folder):
    """A profile whose red and blue have changed places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    Image.merge("RGB", photo.split()[::-1]).save(folder / "photo.png", icc_profile=swapped)


def heic(photo, folder):
    import pillow_heif

    pillow_heif.from_pillow(photo).save(folder / "photo.heic")


def deep(scale, dtype, suffix):
    return lambda grey, folder: Image.fromarray((np.asarray(grey) * scale).astype(dtype)).save(
        folder / f"photo.{suffix}"
    )


COLOUR = {
    **{f"exif {n}": oriented(n) for n in range(2, 9)},
    **{f"turned {suffix}": oriented(6, suffix) for suffix in ("png", "tif", "webp", "avif")},
    "cmyk": lambda photo, folder: photo.convert("CMYK").save(folder / "photo.jpg"),
    "wrong suffix": lambda photo, folder: photo.save(folder / "PHOTO.JPG", "PNG"),
    "animated": lambda photo, folder: photo.save(
        folder / "photo.gif", save_all=True, append_images=[ImageOps.invert(photo)]
    ),
    "large": lambda photo, folder: photo.resize((4800, 3200)).save(folder / "photo.jpg"),
    "broken profile": lambda photo, folder: photo.save(folder / "photo.jpg", icc_profile=b"?"),
    "transparent": transparent,
    "profile": other_primaries,
    "heic": heic,
}
GREY = {
    "16-bit": deep(257.0, "<u2", "png"),
    "big-endian": deep(257.0, ">u2", "tif"),
    "12-bit": deep(16.0, "<u2", "tif"),
    "float to 1": deep(1 / 255, "f4", "tif"),
    "float to 255": deep(1.0, "f4", "tif"),
}


@pytest.mark.parametrize("form", [*COLOUR, *GREY])
def test_every_form_gives_its_reference_in_torch_and_in_onnx(
    form, model_folder, shared_index, tmp_path
):
    photo = reference() if form in COLOUR else reference().convert("L")
    (COLOUR | GREY)[form](photo.copy(), tmp_path)
    (path,) = tmp_path.iterdir()
    preprocess = Preprocess(Size(32, 32), "pad")
    found, expected = (
        preprocess.pixels(preprocess.open(image)).astype(int) for image in (path, photo)
    )
    assert np.abs(found - expected).mean() < 3
    vectors = torch.tensor(fewvit.Model.load(model_folder).embed([path, photo]))
    assert torch.cosine_similarity(*vectors, dim=0) > 0.995
    assert shared_index.predict(path).label == shared_index.predict(photo).label


@pytest.fixture(scope="module")
def shared_index(model_folder, photos, tmp_path_factory):
    return fewvit.Index.build(photos, tmp_path_factory.mktemp("index") / "i.fv", model=model_folder)


def test_arrays_and_tensors_are_images_too():
    pixels = np.array(reference())
    for form in (
        pixels,
        pixels / 255,
        pixels.astype(int),
        torch.tensor(pixels).permute(2, 0, 1) / 255,
    ):
        assert np.array_equal(open_image(form), pixels)
    for wrong, message in (
        (pixels - 128.0, "not normalised"),
        (np.zeros(5), "not an image"),
        (None, "not an image"),
    ):
        with pytest.raises(UnreadableError, match=message):
            open_image(wrong)


def test_the_fits():
    wide = Image.new("RGB", (300, 100), "red")
    wide.paste("blue", (90, 0, 210, 100))
    stretched, padded, cropped = (
        Preprocess(Size(30, 30), fit).pixels(wide) for fit in ("stretch", "pad", "crop")
    )
    assert stretched[0, 0].tolist() == padded[15, 0].tolist() == [255, 0, 0]
    assert (
        tuple(padded[9, 15]) == tuple(padded[20, 15]) == PADDING and (cropped == (0, 0, 255)).all()
    )
    for fit in ("stretch", "pad", "crop", "ink"):
        for size in ((1, 1), (10000, 2), (2, 10000)):
            assert Preprocess(Size(8, 20), fit).pixels(wide.resize(size)).shape == (8, 20, 3)


def test_ink_ignores_where_a_drawing_is_on_the_page():
    pages = [Image.new("RGB", (100, 100), "white") for _ in range(2)]
    pages[0].paste("black", (5, 10, 15, 40))
    pages[1].paste("black", (70, 55, 80, 85))
    first, second = (Preprocess(Size(16, 16), "ink").pixels(page).astype(int) for page in pages)
    assert np.abs(first - second).max() <= 1 and first[8, 8, 0] < 50


@pytest.fixture
def messy(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "data")
    stream = io.BytesIO()
    reference().save(stream, "JPEG")
    (folder / "a/cut.jpg").write_bytes(stream.getvalue()[:-200])
    (folder / "a/empty.png").touch()
    (folder / "b/page.jpg").write_text("<html>")
    for clutter in ("a/._00.png", "a/Thumbs.db", "a/notes.txt", "__MACOSX/a/x.jpg", ".git/x.png"):
        (folder / clutter).parent.mkdir(parents=True, exist_ok=True)
        (folder / clutter).write_text("clutter")
    return folder


def test_unreadable_files_are_named_and_counted_and_clutter_is_not(
    messy, model_folder, cli, tmp_path
):
    build = ["index", "build", messy, "--model", model_folder, "--out", tmp_path / "i.fv"]
    assert "cut.jpg" in cli(*build, ok=False).stderr and not (tmp_path / "i.fv").exists()
    for result in (
        cli(*build, "--skip-bad"),
        predicted := cli("predict", tmp_path / "i.fv", messy, "--json", ok=False),
    ):
        assert all(
            word in result.stderr
            for word in ("cut.jpg", "empty.png", "page.jpg", "3 images that cannot be read")
        )
        assert not any(word in result.stderr for word in ("._00", "Thumbs", "notes", "MACOSX"))
    assert [set(r) == {"path", "error"} for r in predicted.records].count(False) == 48


def test_heic_without_the_extra_names_it(tmp_path, monkeypatch):
    heic(reference(), tmp_path)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableError, match=r"fewvit\[heic\]"):
        open_image(tmp_path / "photo.heic")


@pytest.mark.parametrize("seed", range(30))
def test_deep_pixels_give_the_same_picture_with_a_hot_pixel(seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, rng.integers(120, 256), (20, 24, *rng.choice([1, 3], 1)), "uint8")
    for white, kind in ((1, "f4"), (255, "f8"), (1023, "u2"), (4095, "i4"), (16383, "u2")):
        deep = (pixels * (white / 255)).astype(kind)
        for hot in (white, white * 1.002 + (white > 255), 65535):
            deep[0, 0] = hot
            error = np.asarray(open_image(deep)).astype(int) - pixels
            assert np.abs(error[1:]).max() <= 1, (white, hot)


def test_alpha_has_a_range_of_its_own():
    pixels = np.array(reference())
    for colours, opaque in ((pixels * 1.0, 1.0), (pixels * (4095 / 255), 65535)):
        layered = np.dstack([colours, np.full(pixels.shape[:2], opaque)])
        assert np.array_equal(open_image(layered), pixels)


def test_overshoot_and_dark_16_bit_pictures_keep_their_brightness():
    pixels = np.array(reference())
    ringing = pixels * 1.1 - 5
    assert np.abs(open_image(ringing) - ringing.clip(0, 255)).max() <= 0.51
    assert np.array_equal(open_image((pixels // 8).astype("u2") * 257), pixels // 8)


@pytest.mark.parametrize("kind", ["bool", "uint8", "uint16", "int64", "float32"])
def test_a_mask_is_black_and_white(kind, tmp_path):
    mask = np.eye(8)
    Image.fromarray(mask.astype("uint8")).save(tmp_path / "mask.png")
    for form in (mask.astype(kind), tmp_path / "mask.png"):
        assert np.array_equal(np.asarray(open_image(form))[..., 0], 255 * mask)


def test_a_photo_with_malformed_exif_is_read_upright(tmp_path):
    def exif(*entries):
        rows = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
        return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + rows + bytes(4)

    turned, text_for_a_number = (274, 3, 1, b"\6\0\0\0"), (296, 2, 3, b"ab\0\0")
    path = tmp_path / "photo.webp"
    reference().rotate(90, expand=True).save(path, exif=exif(turned, text_for_a_number))
    with pytest.raises((TypeError, struct.error)):
        ImageOps.exif_transpose(Image.open(path))
    assert np.abs(np.asarray(open_image(path), int) - reference()).mean() < 3
    reference().save(path, exif=b"Exif\0\0no header")
    assert np.abs(np.asarray(open_image(path), int) - reference()).mean() < 3


@pytest.mark.parametrize(
    ("kind", "size", "cost"),
    [
        ("PNG", (400, 400), 160_000),
        ("JPEG", (400, 400), 10_000),
        ("WEBP", (400, 400), 320_000),
        ("PNG", (1, 1000), 16_000),
    ],
)
def test_the_cost_of_decoding_is_known_from_the_header(kind, size, cost):
    file = encoded(Image.new("RGB", size), kind)
    assert fewvit.count_pixels(file) == size[0] * size[1]
    assert fewvit.count_pixels(file, at_least=100) == cost


def test_threads_decode_no_more_at_once_than_the_budget_and_one_larger_image():
    budget, held, peaks = Budget(10), [], []

    def decode(pixels):
        with budget.holding(pixels):
            held.append(pixels)
            peaks.append(list(held))
            time.sleep(0.001)
            held.remove(pixels)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(decode, np.random.default_rng(0).integers(1, 15, 300)))
    assert max(sum(each for each in peak if each <= 10) for peak in peaks) <= 10
    assert max(sum(each > 10 for each in peak) for peak in peaks) == 1
