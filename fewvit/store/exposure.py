"""What the weights of an index have seen, and the trials that tuning left."""

from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from fewvit.calibration.folds import Exposure, Trial
from fewvit.encoders.encoder import TUNED
from fewvit.store.reader import Reader
from fewvit.store.writer import Writer

HASH_BYTES = 8


def write_trials(writer: Writer, trials: Sequence[Trial]) -> None:
    """The trials must be of the same photos."""
    if not trials or not trials[0].photos:
        return writer.put_blob("trials", b"")
    hashes = np.frombuffer(bytes.fromhex("".join(trials[0].photos)), np.uint8)
    arrays = {
        "photos": hashes.reshape(-1, HASH_BYTES),
        "held_out": np.stack([trial.held_out for trial in trials]),
        "tuned": np.stack([trial.tuned for trial in trials]),
    }
    writer.put_blob("trials", safetensors.numpy.save(arrays))


def read_exposure(reader: Reader) -> Exposure:
    trials, columns = [], reader.manifest.build.columns
    if stored := reader.blob("trials"):
        arrays = safetensors.numpy.load(stored)
        photos = [row.tobytes().hex() for row in arrays["photos"]]
        for held_out, tuned in zip(arrays["held_out"], arrays["tuned"], strict=True):
            trials.append(Trial(photos, held_out, tuned, columns[TUNED]))
    seen = (reader.description(encoder)["trained_on"] for encoder in columns)
    return Exposure(frozenset().union(*seen), trials)
