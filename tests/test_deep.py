"""Images of over 8 bits keep their information, on one range for a whole index."""

import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import fewvit
from fewvit.images.copying import copy_of
from fewvit.images.decoding import UnreadableError, content_hash, open_image, samples_of
from fewvit.images.levels import EACH, Levels
from fewvit.images.sources import Box, Crop
from helpers import ROOT, TINY, picture, probabilities

PHOTO = np.asarray(picture("c").resize((60, 40)))
GREY = PHOTO[..., 0]


def close(image, expected, **how):
    found = np.asarray(open_image(image, **how), int)
    return np.abs(found - np.atleast_3d(expected)).max() <= 1


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize("form", ["png", "alpha", "tif", "planes", "lzw", "big-endian"])
def test_deep_colour_gives_its_eight_bit_picture(form, white, tmp_path):
    values, path = (PHOTO * (white / 255)).round().astype("u2"), tmp_path / "a"
    if form in ("png", "alpha"):
        opaque = np.dstack([values, np.full(GREY.shape, 65535, "u2")])
        path.write_bytes(imagecodecs.png_encode(opaque if form == "alpha" else values))
    elif form == "planes":
        tifffile.imwrite(
            path, np.moveaxis(values, 2, 0), photometric="rgb", planarconfig="separate"
        )
    else:
        how = {"lzw": {"compression": "lzw"}, "big-endian": {"byteorder": ">"}}.get(form, {})
        tifffile.imwrite(path, values, photometric="rgb", **how)
    assert close(path, PHOTO) and close(copy_of(path, content_hash(path)), PHOTO)


@pytest.mark.parametrize("kind", ["i1", "i2", "i4", "f2", "f4", "f8"])
def test_negative_values_keep_their_order(kind, tmp_path):
    ramp = np.tile(np.arange(-100, 28), (8, 1))
    tifffile.imwrite(tmp_path / "a.tif", ramp.astype(kind))
    assert (np.diff(np.asarray(open_image(tmp_path / "a.tif"), int)[0, :, 0]) > 0).all()


@pytest.mark.parametrize(("kind", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_white_is_zero(kind, white, tmp_path):
    stored = (white - GREY * (white / 255)).astype(kind)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite")
    assert close(tmp_path / "a.tif", GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_samples_turn_as_pillow_turns_a_picture(orientation, tmp_path):
    tag, path = [(274, "H", 1, orientation)], tmp_path / "a.tif"
    tifffile.imwrite(path, PHOTO.astype("u2") * 257, photometric="rgb", extratags=tag)
    (twin := Image.fromarray(PHOTO)).getexif()[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(twin))
    assert close(path, upright) and np.array_equal(samples_of(path).values // 257, upright)
    crop = Crop(path, Box(3, 5, 30, 20))
    assert close(crop, upright[5:20, 3:30]) and close(
        copy_of(crop, content_hash(crop)), upright[5:20, 3:30]
    )


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_tiff_has_one_page_beside_its_thumbnails(scale, tmp_path):
    def pages(*arrays, **how):
        with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
            for place, array in enumerate(arrays):
                writer.write(array * scale, metadata=None, **how if place else {})
        return tmp_path / "a.tif"

    small = GREY[::4, ::4]
    assert close(pages(GREY, small), GREY) and close(pages(small, GREY), GREY)
    assert close(pages(GREY, GREY[:30, :50], subfiletype=1), GREY)
    for second in (GREY, GREY[:30, :50]):
        with pytest.raises(UnreadableError, match="several pages"):
            open_image(pages(GREY, second))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_white_art_goes_on_black_and_other_art_on_white(mode, tmp_path):
    for ink, paper in ((255, 0), (90, 255)):
        art = Image.new("RGBA", (20, 20), (255, 255, 255, 0))
        art.paste((ink, ink, ink, 255), (5, 5, 15, 15))
        (art.quantize() if mode == "P" else art.convert(mode)).save(tmp_path / "a.png")
        shown = open_image(tmp_path / "a.png")
        assert shown.getpixel((0, 0))[0] == paper and shown.getpixel((9, 9))[0] == ink


def test_a_fourth_band_is_no_alpha_and_other_bands_are_refused(tmp_path):
    bands, path = np.dstack([PHOTO, GREY // 9]).astype("u2") * 257, tmp_path / "a.tif"
    tifffile.imwrite(path, bands, photometric="rgb", extrasamples=["unspecified"])
    assert close(path, PHOTO)
    tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UnreadableError, match="neither grey nor RGB"):
        open_image(path)


def test_a_nearly_black_frame_is_no_mask():
    assert close(GREY.astype("u2"), 0, levels=Levels(0, 65535, False))


@pytest.mark.parametrize("values", [GREY, PHOTO])
def test_counting_the_pixels_of_a_deep_png_decodes_none(values, monkeypatch):
    loads, file = [], imagecodecs.png_encode(values.astype("u2"))
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda picture: loads.append(picture))
    assert fewvit.count_pixels(file) == 2400 and not loads


def frame(label, number, low, span):
    return (low + np.asarray(picture(label, number))[..., 0] * (span / 255)).astype("u2")


def write_frames(folder, classes, numbers=range(4)):
    """Each class is given as its pattern, its lowest value and its span."""
    for name, (pattern, low, span) in classes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            Image.fromarray(frame(pattern, number, low, span)).save(folder / name / f"{number}.png")
    return folder


def names_all(index, folder):
    answers = list(index.predict_many(folder))
    return len(answers) > 1 and all(f"/{answer.label}/" in answer.path for answer in answers)


DIM_AND_BRIGHT = {"dim": ("a", 0, 4095), "bright": ("a", 0, 65535)}
THERMAL = {"disc": ("a", 51400, 110), "tile": ("b", 51400, 110), "warm": ("a", 51500, 110)}


@pytest.mark.parametrize("classes", [DIM_AND_BRIGHT, THERMAL], ids=["dim", "thermal"])
@pytest.mark.parametrize("way", ["build", "add", "sync", "batch", "arrays"])
def test_one_range_tells_the_classes_apart_however_they_come(way, classes, tmp_path):
    data, later = (
        write_frames(tmp_path / "a", classes),
        write_frames(tmp_path / "b", classes, [8, 9]),
    )
    if way == "build":
        index = fewvit.Index.build(data, tmp_path / "i.fv", keep_photos=True, **TINY)
    else:
        batch = (index := fewvit.Index.create(tmp_path / "i.fv", **TINY)).batch()
        for label, how in classes.items():
            if way == "sync":
                index.sync({label: data / label})
            else:
                arrays = [frame(how[0], number, *how[1:]) for number in range(4)]
                (batch if way == "batch" else index).add(
                    label, arrays if way == "arrays" else data / label
                )
        batch.finish()
    assert names_all(fewvit.Index(index.path), later) and index.info()["images"] == 4 * len(classes)
    shutil.rmtree(data)
    index.rebuild()
    assert names_all(index, later)
    assert fewvit.export(index, tmp_path / "out")["levels"] == tuple(index.info()["levels"])


def test_a_frame_outside_the_range_is_refused_with_the_cause(tmp_path):
    index = fewvit.Index.build(write_frames(tmp_path / "a", THERMAL), tmp_path / "i.fv", **TINY)
    with pytest.raises(fewvit.FewvitError, match="outside those of the enrolled photos, 51"):
        index.predict(frame("a", 0, 30000, 110))


def test_widening_equals_a_fresh_build_and_never_flattens_the_enrolled(tmp_path):
    data = write_frames(
        tmp_path / "a",
        {"dim": ("a", 0, 16383), "other": ("b", 0, 16383), "bright": ("a", 0, 65535)},
    )
    whole = fewvit.Index.build(data, tmp_path / "whole.fv", extra_views=2, **TINY)
    first = {label: data / label for label in ("dim", "other")}
    index = fewvit.Index.build(first, tmp_path / "i.fv", extra_views=2, **TINY)
    index.drop(1)
    index.add("bright", data / "bright")
    index.undo()
    index.undo()
    index.add("bright", data / "bright")
    assert np.allclose(probabilities(index, data), probabilities(whole, data), atol=1e-4)
    assert index.thumbnail(1) == whole.thumbnail(whole.list("dim")[0]["id"])
    thermal = fewvit.Index.build(write_frames(tmp_path / "b", THERMAL), tmp_path / "t.fv", **TINY)
    with pytest.raises(fewvit.FewvitError, match="enrolled ones would be flat"):
        thermal.add("bright", data / "bright")


def test_a_model_keeps_its_range_and_episodes_share_one(tmp_path):
    data = write_frames(tmp_path / "a", DIM_AND_BRIGHT)
    fewvit.train(data, tmp_path / "m", episodes=1, **TINY)
    index = fewvit.Index.build({"dim": data / "dim"}, tmp_path / "i.fv", model=tmp_path / "m")
    assert index.info()["levels"] == [0, 65535]
    assert fewvit.episode_eval(data, episodes=9, **TINY)[0]["accuracy"] == 1


def test_a_large_copy_stays_deep():
    noise = np.random.default_rng(0).integers(51400, 51500, (1000, 1200), "u2")
    small = samples_of(copy_of(noise, content_hash(noise))).values
    assert small.shape == (768, 922) and abs(small.mean() - noise.mean()) < 1


def test_an_index_of_an_earlier_release_judges_each_image_until_it_is_rebuilt(tmp_path):
    index = fewvit.Index(shutil.copy(ROOT / "tests/formats/2/index.fv", tmp_path))
    index.add("deep", frame("a", 0, 0, 4095))
    vectors = index.embed([GREY.astype("u2") * 257, (GREY * (4095 / 255)).round().astype("u2")])
    assert index.info()["levels"] is None and np.allclose(*vectors)
    with pytest.raises(fewvit.FewvitError, match=r"as flat.*index rebuild"):
        index.add("thermal", frame("a", 0, 51400, 110))


def test_such_an_index_sees_deep_colour_and_white_is_zero_as_it_enrolled_them(tmp_path):
    assert close(imagecodecs.png_encode(PHOTO.astype("u2") * 16), PHOTO // 16, levels=EACH)
    tifffile.imwrite(tmp_path / "a.tif", GREY.astype("u2") * 257, photometric="miniswhite")
    assert close(tmp_path / "a.tif", GREY, levels=EACH)
