"""`fewvit serve`: python benchmarks/server.py [throughput] [overhead] [editing] [memory] [page]
[bombs]

The clients run on the same cores as the server.
"""

import http.client
import os
import re
import shutil
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

import fewvit
import synthetic
from common import FAST, FEWVIT, GROCERY, WORK, indexed, main, run, show
from fewvit.images.decoding import encoded, open_image, thumbnail
from fewvit.images.deep import as_tiff
from fewvit.server.settings import Limits

PHOTOS = sorted(GROCERY.glob("test/*/*/*.jpg"))
CLIENTS, ROUNDS = 8, 5
ALL_IN_VIEW_SHOWN = """() => {
    const frames = [...document.querySelectorAll(".thumbnail")];
    const inView = frames.filter((frame) => frame.getBoundingClientRect().top < innerHeight);
    return inView.length && inView.every((frame) => frame.querySelector("img")?.naturalWidth)
        && performance.now();
}"""


@cache
def grocery() -> Path:
    return indexed(GROCERY / "train", "--shots", 5, *FAST)


@contextmanager
def serving(index: Path, *flags: str) -> Iterator[int]:
    """Serve a copy, with an empty cache, and yield the port."""
    shutil.rmtree(cache_folder := WORK / "empty-cache", ignore_errors=True)
    copy = shutil.copy(index, WORK / "served.fv")
    command = ["env", f"FEWVIT_CACHE={cache_folder}", *FEWVIT, "serve", copy, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            yield int(re.findall(r":(\d+)/", process.stderr.readline())[0])
        finally:
            process.terminate()


def connected(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port))


def post(connection: http.client.HTTPConnection, route: str, image: bytes) -> float:
    """Return the seconds that it took. Any failure stops the benchmark."""
    began = time.perf_counter()
    connection.request("POST", route, image)
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body
    return time.perf_counter() - began


def client(port: int, photos: Sequence[Path]) -> list[float]:
    with connected(port) as connection:
        return [post(connection, "/v1/predict", photo.read_bytes()) for photo in photos]


def crowd(port: int, photos: Sequence[Path]) -> float:
    """Return the images per second."""
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, [port] * CLIENTS, [photos[n::CLIENTS] for n in range(CLIENTS)]))
    return len(photos) / (time.perf_counter() - began)


def throughput() -> None:
    """`started` is the command's rate once the time that it takes for one photo is taken off."""
    rates: dict[str, list[float]] = {"command": [], "started": [], "server": [], "collecting": []}
    for _ in range(ROUNDS):
        one, every = (run(*FEWVIT, "predict", grocery(), *some) for some in (PHOTOS[:1], PHOTOS))
        rates["command"].append(len(PHOTOS) / every.seconds)
        rates["started"].append((len(PHOTOS) - 1) / (every.seconds - one.seconds))
        for name, flags in (("server", []), ("collecting", ["--collect"])):
            with serving(grocery(), *flags) as port:
                rates[name].append(crowd(port, PHOTOS))
    medians = {name: median(each) for name, each in rates.items()}
    ratios = {f"of_{name}": medians["server"] / medians[name] for name in ("command", "started")}
    show("throughput", **medians, **ratios, rounds=rates)


def overhead() -> None:
    """Each photo is decoded and embedded in this process, and then sent to the server."""
    live, embedding, beyond = fewvit.Index(grocery())._live, [], []
    ensemble = live.ensemble(live.manifest().build)
    preprocess, engine = ensemble.encoders[0].preprocess, ensemble.engines["main"]
    with serving(grocery()) as port, connected(port) as own:
        for image in map(Path.read_bytes, PHOTOS[::4]):
            began = time.perf_counter()
            engine.run(preprocess.pixels(preprocess.open(image))[None])
            embedding.append(time.perf_counter() - began)
            beyond.append(post(own, "/v1/predict", image) - embedding[-1])
    milliseconds = {"embedding_ms": 1000 * median(embedding), "beyond_ms": 1000 * median(beyond)}
    show("overhead", **milliseconds, ratio=median(beyond) / median(embedding))


def editing() -> None:
    """One client. The first edit, which starts the worker, is among those measured."""
    done = threading.Event()

    def add_one_a_second(port: int) -> list[float]:
        seconds, began = list[float](), time.monotonic()
        with connected(port) as connection:
            for photo in PHOTOS[1::10]:
                route = f"/v1/photos?label={photo.parts[-3]}/{photo.parts[-2]}"
                seconds.append(post(connection, route, photo.read_bytes()))
                if done.wait(began + len(seconds) - time.monotonic()):
                    break
        return seconds

    with serving(grocery()) as port, ThreadPoolExecutor(1) as pool:
        idle = np.percentile(client(port, PHOTOS[::2]), 95)
        adding = pool.submit(add_one_a_second, port)
        busy = np.percentile(client(port, PHOTOS[::2]), 95)
        done.set()
        adds = adding.result()
    show("adding", count=len(adds), first_seconds=adds[0], median_seconds=median(adds))
    show("editing", idle_ms=1000 * idle, busy_ms=1000 * busy, ratio=busy / idle)


def memory() -> None:
    sizes, photos = [], cycle(PHOTOS)
    with serving(grocery()) as port:
        for requests in (1000, 9000):
            crowd(port, list(islice(photos, requests)))
            with connected(port) as connection:
                connection.request("GET", "/metrics")
                text = connection.getresponse().read().decode()
            sizes.append(float(re.findall(r"\nprocess_resident_memory_bytes (.*)", text)[0]) / 1e6)
    show("memory", megabytes=sizes, ratio=sizes[1] / sizes[0])


def large_images() -> Iterator[tuple[str, bytes]]:
    """Small files that decode as large as the server allows, in the kinds that cost the most."""
    largest, shared = (int(n**0.5) for n in (Limits.decoded_pixels, Limits.shared_pixels))
    turned, jpeg = Image.Exif(), int(Limits.pixels**0.5)
    turned[ExifTags.Base.Orientation] = 6
    kinds: list[tuple[str, str, tuple[int, int], dict[str, Any]]] = [
        ("JPEG", "RGB", (jpeg, jpeg), {"progressive": True, "subsampling": 0}),
        ("JPEG", "CMYK", (Limits.decoded_pixels // 1500, 1500), {"progressive": True}),
        ("PNG", "RGB", (Limits.decoded_pixels // 16, 16), {}),
        ("PNG", "RGB", (16, Limits.decoded_pixels // 16), {}),
    ]
    for side in (largest, shared):
        costly = (int(side / 2**0.5),) * 2
        kinds += [
            ("PNG", "RGBA", (side, side), {"exif": turned}),
            ("PNG", "I;16", costly, {}),
            ("TIFF", "F", (side, side), {"compression": "tiff_deflate"}),
            ("WEBP", "RGBA", costly, {"method": 0}),
            ("AVIF", "RGBA", (side, side), {"speed": 10, "subsampling": "4:4:4"}),
            ("JPEG2000", "RGBA", costly, {}),
        ]
    for kind, mode, size, options in kinds:
        picture = Image.linear_gradient("L").resize(size).convert(mode)
        if mode == "RGBA":
            picture.putalpha(200)
        yield f"{kind} {mode} {size[0]} x {size[1]}", encoded(picture, kind, **options)
    for kind, samples, cost in (("PNG", "u2", 4), ("TIFF", "u2", 2), ("TIFF", "f4", 4)):
        side = int((Limits.decoded_pixels / cost) ** 0.5)
        deep = np.tile(np.arange(side, dtype=samples)[:, None, None], (1, side, 4))
        file = bytes(imagecodecs.png_encode(deep)) if kind == "PNG" else as_tiff(deep, None)
        yield f"{kind} RGBA {samples} {side} x {side}", file


def megabytes_of(server: int) -> float:
    """Return the resident memory of the server and its workers."""
    listed = ["ps", "-o", "rss=", "--pid", str(server), "--ppid", str(server)]
    return sum(map(int, subprocess.check_output(listed).split())) / 1024


def bombs() -> None:
    """Twelve clients send each kind of large image to one server, and one sends a small photo."""

    def send(route: str, image: bytes) -> int:
        with connected(port) as connection:
            connection.request("POST", route, image)
            return connection.getresponse().status

    def watch(work: Sequence[Future[int]]) -> float:
        peak = 0.0
        while not all(each.done() for each in work):
            peak = max(peak, megabytes_of(server))
            time.sleep(0.02)
        return peak

    routes = ["/v1/predict"] * 8 + ["/v1/photos?label=large"] * 4
    sizes = [Limits.held_bytes // 17] * 8 + [Limits.body_bytes - 8] * 4  # Their queues are full.
    with serving(grocery(), "--collect") as port, ThreadPoolExecutor(len(routes) + 1) as pool:
        server = int(subprocess.check_output(["pgrep", "-f", f"serve {WORK}/served.fv"]))
        client(port, PHOTOS[:1])
        idle = megabytes_of(server)
        for name, image in large_images():
            padded = (image.ljust(size, b"\0") + os.urandom(8) for size in sizes)
            work = [pool.submit(send, *each) for each in zip(routes, padded, strict=True)]
            peak, waits = pool.submit(watch, work), []
            while not peak.done():
                waits += client(port, PHOTOS[:1])
                time.sleep(0.2)
            statuses = Counter(each.result() for each in work)
            figures = {"over_idle_mb": peak.result() - idle, "small_photo_seconds": max(waits)}
            show(name, **figures, statuses=statuses)


def page() -> None:
    """From opening the address until each thumbnail in view shows. Five photos per class."""
    from playwright.sync_api import sync_playwright

    pictures = [thumbnail(open_image(photo)) for photo in PHOTOS[::10]]
    path, rng, milliseconds = WORK / "classes.fv", np.random.default_rng(0), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for classes in (100, 10_000):
            photos = (
                replace(synthetic.photo(f"class {n}", centre, rng), thumbnail=pictures[n % 81])
                for n, centre in enumerate(rng.standard_normal((classes, synthetic.WIDTH), "f"))
                for _ in range(5)
            )
            synthetic.write(path, photos, thumbnails=True)
            with serving(path) as port:
                times = []
                for _ in range(9):
                    with closing(browser.new_page()) as tab:
                        tab.goto(f"http://127.0.0.1:{port}/#view=gallery")
                        times.append(tab.wait_for_function(ALL_IN_VIEW_SHOWN).json_value())
            milliseconds.append(median(times))
    show("first screen", milliseconds=milliseconds, ratio=milliseconds[1] / milliseconds[0])


if __name__ == "__main__":
    main(throughput, overhead, editing, memory, page, bombs)
