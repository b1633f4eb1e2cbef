"""Videos, through `predict`. tests/test_detect.py has `detect`."""

import weakref

import numpy as np
import pytest

import fewvit
from fewvit.images.decoding import UnreadableError
from fewvit.images.video import frames_of
from helpers import picture
from scenes import write_video

STORY = "a" * 10 + "b" * 10 + "c" * 10


@pytest.fixture
def index(saved_index):
    return fewvit.Index(saved_index)


def film(path, labels=STORY, **how):
    return write_video(path, [picture(k, n).resize((64, 48)) for n, k in enumerate(labels)], **how)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.MOV", "clip.mkv", "clip.ts", "clip.flv"])
def test_every_frame_is_named_at_its_time(name, index, tmp_path):
    answers = list(index.predict_many(clip := film(tmp_path / name)))
    assert "".join(each.label for each in answers) == STORY
    assert [(a.path, a.frame, a.time) for a in answers] == [
        (str(clip), n, n / 10) for n in range(30)
    ]


def test_every_goes_by_the_true_times(index, tmp_path, cli, photos):
    clip = film(tmp_path / "clip.mp4", "aabbcc", times=[0, 100, 1000, 1900, 4200, 4300])
    arguments = photos / "d/00.png", clip, "--every", 1, "--csv", tmp_path / "a.csv", "--json"
    records = cli("predict", index.path, *arguments).records
    told = [(each["label"], each.get("frame"), each.get("time")) for each in records]
    assert told == [("d", None, None), ("a", 0, 0), ("b", 2, 1), ("c", 4, 4.2)]
    assert (tmp_path / "a.csv").read_text().splitlines()[-1].endswith(",4,4.2")


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_phone_s_rotation_is_followed(rotation, tmp_path):
    upright = picture("a").resize((48, 64))
    clip = write_video(
        tmp_path / "a.mp4", [upright.rotate(rotation, expand=True)], rotation=rotation
    )
    (frame,) = frames_of(str(clip), 0)
    assert np.abs(np.asarray(frame.picture, int) - np.asarray(upright)).mean() < 5


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.flv"])
def test_a_cut_off_file_gives_its_frames_and_an_error(name, index, tmp_path, cli):
    clip = film(tmp_path / name, **({"movflags": "faststart"} if "mp4" in name else {}))
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 2 // 3])
    result = cli("predict", index.path, clip, "--json", ok=False)
    *frames, last = result.records
    assert 10 < len(frames) < 30 and STORY.startswith("".join(each["label"] for each in frames))
    assert "cut off" in last["error"] and f"{clip}: it is" in result.stderr


def test_frames_after_damage_still_come(tmp_path):
    data = bytearray((clip := film(tmp_path / "clip.mp4")).read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    clip.write_bytes(data)
    frames = []
    with pytest.raises(UnreadableError, match="damaged"):
        frames.extend(frames_of(str(clip), 0))
    assert len(frames) < 30 and frames[-1].time == 2.9


@pytest.mark.parametrize("content", [b"", b"text", b"ffconcat version 1.0\nfile real.mp4\n", None])
def test_what_is_no_video_is_an_error_and_opens_no_other(content, index, tmp_path, monkeypatch):
    monkeypatch.chdir(film(tmp_path / "real.mp4").parent)
    if content is not None:
        (tmp_path / "fake.mp4").write_bytes(content)
    (answer,) = index.predict_many("fake.mp4")
    assert answer.error and answer.path == "fake.mp4"


def test_only_a_few_frames_are_held_at_once(index, tmp_path, monkeypatch):
    held = []

    def watched(*arguments):
        for frame in frames_of(*arguments):
            held.append(weakref.ref(frame.picture))
            yield frame

    monkeypatch.setattr("fewvit.results.frames_of", watched)
    monkeypatch.setattr("fewvit.threads.cores", lambda: 2)
    answers = index.predict_many(film(tmp_path / "clip.mp4", "a" * 200))
    alive = [sum(each() is not None for each in held) for _ in answers]
    assert len(alive) == 200 and max(alive) < 30


def test_what_takes_no_video_says_so(index, tmp_path, cli):
    clip = film(tmp_path / "clip.mp4", "a")
    with pytest.raises(fewvit.FewvitError, match="use predict_many"):
        index.predict(clip)
    with pytest.raises(fewvit.FewvitError, match="--every must be"):
        next(index.predict_many(clip, every=-1))
    sorting = cli("predict", index.path, clip, "--sort-into", tmp_path / "out", ok=False)
    assert "takes no video" in sorting.stderr
    assert "given by name" in cli("predict", index.path, tmp_path, ok=False).stderr
