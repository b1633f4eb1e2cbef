"""The page's main flows, in Chromium against a running server."""

import os
import re
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

import fewvit
import layouts
from fewvit.images.decoding import encoded
from helpers import TINY, picture, write_classes
from parts import SPOT, part
from scenes import scene
from serving import png, serving, until, uploads

CHROMIUM = shutil.which("chromium")
MARKUP = '<img src=x onerror="alert(1)">/&amp;#?'
FAKE_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
SEND_FILE = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
    const Event = kind === "drop" ? DragEvent : ClipboardEvent;
    document.body.dispatchEvent(
        new Event(kind, { dataTransfer: data, clipboardData: data, bubbles: true })
    );
}"""

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="install chromium to test the page"
)
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", *FAKE_CAMERA]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    """Any script error, alert or request to another host fails the test."""
    faults, page = [], browser.new_page()
    page.set_default_timeout(120_000)
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda note: "Security Policy" in note.text and faults.append(note.text))
    page.on("request", lambda asked: "//127.0.0.1:" in asked.url or faults.append(asked.url))
    yield page
    page.close()
    assert not faults


def click(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def choose(page, button, files):
    with page.expect_file_chooser() as chooser:
        click(page, button)
    chooser.value.set_files(files)


def file(name, content):
    return {"name": name, "mimeType": "image/png", "buffer": content}


def answer(page, text):
    page.get_by_role("dialog").get_by_role("textbox").fill(text)
    page.keyboard.press("Enter")


def told(page, news):
    expect(page.locator(".notices")).to_contain_text(news)


def test_recognise_and_correct(page, server):
    server.index.set("a", {"<b>price</b>": "<u>1</u>"})
    page.goto(server.url)
    photos = [file("<i>.png", png("a")), file("w.png", png("w")), file("bad.png", b"text")]
    choose(page, "Choose photos", photos)
    known, stranger, bad = (page.get_by_role("article", name=each["name"]) for each in photos)
    expect(known.get_by_role("heading", level=2)).to_have_text("a")
    expect(known).to_contain_text(re.compile(r"\d+% likely.*<b>price</b>\s*<u>1</u>"))
    expect(known.locator(".neighbours img")).to_have_count(4)
    expect(stranger.get_by_role("heading", level=2)).to_have_text("Unknown")
    expect(bad).to_contain_text("Cannot read bad.png")
    click(known, "a")
    told(page, "Added the photo to a.")
    click(page, "Undo: add 1 photo to 'a'")
    expect(known.get_by_role("button", name="a", exact=True)).to_be_visible()
    click(stranger, "Another or a new class…")
    answer(page, MARKUP)
    stranger.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{MARKUP} 1 photo")
    assert server.counts() == dict.fromkeys("abcdef", 8) | {MARKUP: 1}


def test_a_fault_is_shown_and_one_click_mends_a_false_alarm(page, line):
    hottest = """(canvas) => Math.max(...canvas.getContext("2d")
        .getImageData(0, 0, canvas.width, canvas.height).data.filter((_, n) => n % 4 === 3))"""
    with serving(line.path) as server:
        page.goto(server.url)
        choose(page, "Choose photos", [file("odd.png", encoded(part(200, spot=SPOT), "PNG"))])
        card = page.get_by_role("article", name="odd.png")
        expect(card.get_by_role("heading", level=2)).to_have_text("Not like good")
        expect(card.locator(".box")).to_be_visible()
        expect(card).not_to_contain_text("%")
        until(lambda: card.locator("canvas").evaluate(hottest) > 100)
        click(card, "It is good")
        expect(card.get_by_role("heading", level=2)).to_have_text("Like good")
        until(lambda: card.locator("canvas").evaluate(hottest) == 0)
        page.get_by_role("link", name="Health").click()
        click(page.get_by_role("region", name="Inspection"), "Drop")
        told(page, "Dropped")
        assert server.counts() == {"good": 12}


def test_drop_paste_and_the_camera(page, server):
    page.goto(server.url)
    click(page, "Use the camera")
    click(page, "Take a photo")
    expect(page.get_by_role("article", name="camera-")).to_contain_text("Nearest photos")
    for kind, label in (("drop", "b"), ("paste", "c")):
        page.evaluate(SEND_FILE, [kind, list(png(label))])
        card = page.get_by_role("article", name=f"{kind}.png")
        expect(card.get_by_role("heading", level=2)).to_have_text(label)


def test_an_empty_index_is_filled_from_a_folder(page, server, tmp_path):
    for label in "abcdef":
        server.index.remove(label)
    folder = write_classes(tmp_path / "shop", ["w", "fruit/x"], 17)
    (folder / "w/notes.txt").write_text("text")
    (folder / "w/broken.png").write_text("text")
    page.goto(server.url)
    page.get_by_role("link", name="Add classes").click()
    choose(page, "Add a folder", folder)
    expect(page.get_by_role("dialog")).to_contain_text("w/broken.png: not an image")
    click(page, "Add without the bad files")
    told(page, "Added 34 photos.")
    expect(page.get_by_role("list", name="Classes").locator("img")).to_have_count(2)
    assert server.counts() == {"fruit/x": 17, "w": 17}


@pytest.mark.parametrize("writer", ["yolo_of_roboflow", "zipped"])
def test_a_folder_or_a_zip_is_read_by_its_label_files(writer, page, server, tmp_path):
    photos = [(label, picture(label, number)) for number in range(2) for label in ("w", MARKUP)]
    data, before = getattr(layouts, writer)(tmp_path / "shop", photos)[0], server.counts()
    page.goto(f"{server.url}/#view=gallery")
    choose(page, "Add a zip" if writer == "zipped" else "Add a folder", data)
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("Read as (YOLO|Pascal VOC)"))
    click(page, "Add")
    told(page, "Added 4 photos.")
    assert server.counts() == before | {"w": 2, MARKUP: 2}
    assert len({photo["group"] for photo in server.index.list("w")}) == 2


def test_the_page_asks_which_column_is_the_label(page, server, tmp_path):
    rows = [
        (name, "Aves", label) for name, label in layouts.saved([("owl", picture("w"))], tmp_path)
    ]
    layouts.table(tmp_path / "birds.csv", [("file", "class", "species"), *rows])
    page.goto(f"{server.url}/#view=gallery")
    choose(page, "Add photos", sorted(tmp_path.iterdir()))
    expect(page.get_by_role("dialog")).to_contain_text("birds.csv: line 1: 'class' and 'species'")
    answer(page, "species")
    click(page, "Add")
    told(page, "Added 1 photo.")
    assert server.counts()["owl"] == 1


def test_an_upload_is_one_edit(page, server, tmp_path):
    folder = write_classes(tmp_path / "piles", ["a", "w%3Ax", "_unknown"], 17, seed=3)
    before = server.counts()
    page.goto(f"{server.url}/#view=gallery")
    choose(page, "Add a folder", folder)
    click(page, "Add")
    told(page, "Added 34 photos.")
    assert server.counts() == before | {"a": 25, "w:x": 17}
    click(page.locator(".notices"), "Undo")
    told(page, "Took back: add 34 photos to 2 classes.")
    assert server.counts() == before


def test_a_class_that_changes_during_its_upload_does_not_come_back(page, server, tmp_path):
    def meanwhile(route):
        if "a" in server.counts():
            server.index.rename("a", "apple")
            server.index.remove("b")
            server.index.merge("c", "d")
        route.continue_()

    page.goto(f"{server.url}/#view=gallery")
    page.route("**/v1/uploads/*/next*", meanwhile)
    choose(page, "Add a folder", write_classes(tmp_path / "more", "abc", 17, seed=3))
    click(page, "Add")
    told(page, "Added 34 photos. Left out the photos for 'b'")
    assert server.counts() == {"apple": 25, "d": 33, "e": 8, "f": 8}


def test_a_notice_undoes_its_own_edit_or_none(page, browser, server):
    def drop_one(tab, label):
        tab.goto(f"{server.url}/#view=gallery&label={label}")
        tab.get_by_role("checkbox").first.check()
        click(tab, "Drop")

    def overtaken(route):
        """The other tab's edit lands before this one has heard of its own."""
        reply = route.fetch()
        drop_one(other, "b")
        told(other, "Dropped 1 photo.")
        route.fulfill(response=reply)

    with closing(browser.new_page()) as other:
        page.route("**/v1/photos/drop*", overtaken)
        drop_one(page, "a")
        told(page, "Dropped 1 photo.")
        click(page.locator(".notices"), "Undo")
        told(page, "Nothing was undone, because the last edit is now another")
        assert [server.counts()[label] for label in "ab"] == [7, 7]
        click(other.locator(".notices"), "Undo")
        told(other, "Took back")
        assert [server.counts()[label] for label in "ab"] == [7, 8]


def test_a_correction_moves_an_enrolled_photo_and_a_stranger_has_no_price(page, server, photos):
    for label in "abcdef":
        server.index.set(label, {"price": "9.99"})
    page.goto(server.url)
    own = file("own.png", (photos / "a/00.png").read_bytes())
    choose(page, "Choose photos", [own, file("w.png", png("w"))])
    expect(stranger := page.get_by_role("article", name="w.png")).to_contain_text("Unknown")
    expect(stranger).not_to_contain_text("9.99")
    click(page.get_by_role("article", name="own.png"), "Another or a new class…")
    answer(page, "b")
    told(page, "to b.")
    assert [server.counts()[label] for label in "ab"] == [7, 9]


def test_search_page_select_move_and_drop(page, server, later):
    server.index.add("f", later / "f")
    server.index.add("e", later / "e")
    page.goto(f"{server.url}/#view=gallery")
    page.get_by_role("link", name="68 photos").click()
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("checkbox")).to_have_count(8)
    page.get_by_role("searchbox").fill("09.PNG")
    expect(page.get_by_role("checkbox")).to_have_count(2)
    click(page, "Select all")
    click(page, "Drop")
    told(page, "Dropped 2 photos.")
    page.get_by_role("link", name="6 classes").click()
    page.get_by_role("searchbox").fill("b")
    expect(page.get_by_role("listitem")).to_have_count(1)
    page.get_by_role("link", name="b 8 photos").click()
    page.get_by_role("checkbox").nth(1).click()
    page.get_by_role("checkbox").nth(3).click(modifiers=["Shift"])
    click(page, "Move…")
    click(page, "c 8 photos")
    expect(page.get_by_role("checkbox")).to_have_count(5)
    assert server.counts() == {"a": 8, "b": 5, "c": 11, "d": 8, "e": 17, "f": 17}


def test_rename_data_merge_and_undo_by_keyboard(page, server):
    def press(name):
        for _ in range(60):
            if page.evaluate("document.activeElement.innerText").strip().startswith(name):
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {name}")

    def type_in(text):
        expect(page.get_by_role("dialog")).to_be_visible()
        for number, piece in enumerate(text.split("\t")):
            page.keyboard.press("Tab" if number else "ControlOrMeta+a")
            page.keyboard.type(piece)
        page.keyboard.press("Enter")

    heading = page.get_by_role("heading", level=1)
    page.goto(f"{server.url}/#view=gallery&label=a")
    expect(heading).to_have_text("a 8 photos")
    press("Rename")
    type_in("apple")
    expect(heading).to_have_text("apple 8 photos")
    press("Edit data")
    type_in("sku\t007")
    expect(page.get_by_role("definition")).to_have_text("007")
    press("Merge")
    type_in("b")
    expect(heading).to_have_text("b 16 photos")
    press("Undo")
    expect(heading).to_have_text("b 8 photos")
    assert server.index.info()["data"] == {"apple": {"sku": "007"}}


def test_a_double_click_or_part_of_a_name_makes_no_stray_edit(page, server):
    server.index.rename("b", "banana")
    server.index.drop(1)
    page.goto(f"{server.url}/#view=gallery&label=a")
    undo = page.get_by_role("button", name="Undo:")
    undo.click()
    told(page, "Took back: drop 1 photo.")
    undo.evaluate("(button) => button.dispatchEvent(new MouseEvent('click', { detail: 2 }))")
    page.get_by_role("checkbox").first.check()
    click(page, "Move…")
    answer(page, "ban")
    expect(page.get_by_role("button", name="banana 8 photos")).to_be_focused()
    page.keyboard.press("Enter")
    told(page, "Moved 1 photo to banana.")
    click(page, "Rename…")
    answer(page, "banana")
    expect(page.get_by_role("dialog")).to_contain_text("Merge a into banana?")


def test_the_inbox_by_groups(page, server):
    page.goto(f"{server.url}/#view=inbox")
    expect(page.get_by_role("main")).to_contain_text("The inbox is empty")
    server.ok("POST", "/v1/predict", files=uploads("w", 5))
    page.reload()
    group = page.get_by_role("article").first
    expect(group).to_contain_text("Likely a new class")
    size = group.get_by_role("checkbox").count()
    group.get_by_role("checkbox").first.uncheck()
    server.index.set("a", {"edited": "by another"})
    expect(page.get_by_role("banner")).to_contain_text("Undo: set edited")
    click(group, f"Label {size - 1}…")
    answer(page, "w")
    expect(page.get_by_role("checkbox")).to_have_count(6 - size)
    count = page.get_by_role("article").first.get_by_role("checkbox").count()
    page.get_by_role("button", name="Discard").first.click()
    told(page, f"Discarded {count} photo")
    assert server.counts()["w"] == size - 1 and server.index.status()["inbox"] == 6 - size - count


def test_health_mends_what_it_finds(page, server):
    server.index.move("b", 1)
    server.index.drop(range(41, 45))
    page.goto(f"{server.url}/#view=health")
    expected = f"{server.index.info()['estimate']['accuracy']:.0%}"
    expect(page.get_by_role("region", name="Accuracy to expect")).to_contain_text(expected)
    expect(page.get_by_role("region", name="Confused pairs")).to_contain_text("mix-up")
    click(page, "Move to a")
    told(page, "Moved 1 photo to a.")
    thin = page.get_by_role("region", name="Thin classes")
    with page.expect_file_chooser() as chooser:
        click(thin, "Add photos to f")
    chooser.value.set_files([file("f.png", png("f"))])
    expect(thin).to_contain_text("Every class has at least 5")
    click(page, "Tune…")
    page.get_by_role("spinbutton").fill("0.02")
    click(page, "Start tuning")
    expect(page.get_by_role("region", name="Tuning").get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_role("region", name="Tuning")).to_contain_text("Tuning has finished")
    assert server.counts() == dict.fromkeys("abcde", 8) | {"f": 5}


def test_every_view_fits_a_phone(page, server):
    server.index.rename("a", "a" * 300)
    server.ok("POST", "/v1/predict", files=uploads("w", 5))
    page.set_viewport_size({"width": 340, "height": 640})
    page.emulate_media(color_scheme="dark")
    page.goto(server.url)
    choose(page, "Choose photos", [file("a" * 200, png("a"))])
    for view in ("recognise", "gallery", f"gallery&label={'a' * 300}", "inbox", "health"):
        page.goto(f"{server.url}/#view={view}")
        expect(page.locator("main img, .figure").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_a_token_read_only_and_a_server_that_is_gone(page, saved_index):
    with serving(saved_index, "--read-only", token="right") as server:
        page.goto(f"{server.url}/#view=gallery&label=a")
        for token in ("wrong", "right"):
            page.get_by_label("Token").fill(token)
            click(page, "Open")
            expect(page.get_by_role("alert")).to_have_count(int(token == "wrong"))
        expect(page.get_by_role("list", name="Photos").locator("img")).to_have_count(8)
        expect(page.get_by_role("button", name=re.compile("Add|Rename|Select"))).to_have_count(0)
    page.get_by_role("link", name="All classes").click()
    expect(page.get_by_role("alert").first).to_contain_text("Check that it is running")


def spot(page, x, y):
    """Return where a pixel of the scene is on the screen."""
    board = page.locator(".board").bounding_box()
    return board["x"] + x * board["width"] / 144, board["y"] + y * board["width"] / 144


def drag(page, start, end):
    page.mouse.move(*spot(page, *start))
    page.mouse.down()
    page.mouse.move(*spot(page, *end), steps=3)
    page.mouse.up()


def swipe(page, start, end):
    session = page.context.new_cdp_session(page)
    for kind, points in (("touchStart", [start]), ("touchMove", [end]), ("touchEnd", [])):
        touches = [dict(zip("xy", spot(page, *point), strict=True)) for point in points]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})


def test_boxes_are_drawn_by_mouse_touch_and_keyboard_and_then_learned(page, tmp_path):
    index = fewvit.Index.create(tmp_path / "new.fv", **TINY, finder_steps=30)

    def holds(*expected):
        def boxes():
            return sorted((b["label"], b["box"]) for b in index.scenes()["scenes"][0]["boxes"])

        until(lambda: boxes() == sorted(expected), seconds=60)
        expect(page.locator(".box")).to_have_count(len(expected))
        expect(page.locator(".undo")).to_have_attribute("aria-disabled", "false")

    page.set_viewport_size({"width": 1280, "height": 1200})
    with serving(index.path) as server:
        page.goto(server.url)
        page.get_by_role("link", name="Box objects in scenes").click()
        choose(page, "Add scenes", [file("<i>.png", encoded(scene("ab", 1)[0], "PNG"))])
        page.get_by_role("link", name="Not boxed yet").click()
        drag(page, (10, 10), (40, 30))
        answer(page, MARKUP)
        page.get_by_label("Label of new boxes").fill("b")
        swipe(page, (100, 80), (60, 50))
        holds((MARKUP, [10, 10, 40, 30]), second := ("b", [60, 50, 100, 80]))
        drag(page, (20, 20), (0, 25))
        drag(page, (30, 35), (50, 40))
        holds((MARKUP, [0, 15, 50, 40]), second)
        for key in ("ArrowRight", "ArrowRight", "Shift+ArrowDown"):
            page.keyboard.press(key)
        holds((MARKUP, [2, 15, 52, 41]), second)
        page.keyboard.press("Enter")
        answer(page, "z")
        holds(first := ("z", [2, 15, 52, 41]), second)
        page.keyboard.press("Delete")
        holds(second)
        click(page, "Undo: delete 1 box in <i>.png")
        holds(first, second)
        page.get_by_role("link", name="All scenes").click()
        click(page, "Learn to find")
        expect(page.get_by_label("The finder")).to_contain_text("learned from 2 boxes in 1 scene")


def test_recognise_counts_and_its_proposals_are_accepted(page, finder):
    finder.rename("a", MARKUP)
    with serving(finder.path) as server:
        page.goto(server.url)
        choose(page, "Choose photos", [file("shelf.png", encoded(scene("abb", 8)[0], "PNG"))])
        expect(page.locator(".counts li")).to_have_text([f"{MARKUP}1", "b2"])
        expect(page.locator(".box")).to_have_count(3)
        click(page, "Correct it as a scene")
        click(page, "Propose boxes")
        page.get_by_role("button", name="Proposed b").first.press("Delete")
        click(page, "Accept 2 proposals")
        told(page, "Accepted 2 proposals.")
        assert [each["label"] for each in finder.scenes()["scenes"][-1]["boxes"]] == [MARKUP, "b"]


def test_learning_from_unlabelled_photos(page, server, tmp_path):
    server.ok("POST", "/v1/predict", files=uploads("w", 2))
    page.goto(f"{server.url}/#view=health")
    choose(
        page, "Learn from a folder", write_classes(tmp_path / "pile", "abcdef", 5, seed=8, noise=90)
    )
    pile = page.get_by_role("region", name="Unlabelled photos")
    expect(pile).to_contain_text(re.compile(r"learns from \d+ of 30 unlabelled photos"))
    click(pile, "Learn from the inbox")
    told(page, "Added 2 unlabelled photos from the inbox.")
    click(pile, "Drop them")
    told(page, "Dropped 32 unlabelled photos.")
    assert server.counts() == dict.fromkeys("abcdef", 8)


def test_the_page_says_which_answers_are_sure(page, server, later):
    server.index.calibrate(later, max_error=0.1)
    page.goto(server.url)
    choose(page, "Choose photos", [file("a.png", encoded(picture("a", noise=0), "PNG"))])
    expect(page.get_by_role("article", name="a.png")).to_contain_text("Sure: it may be accepted")
    page.goto(f"{server.url}/#view=health")
    expect(page.get_by_role("main")).to_contain_text("at most 10% of those are wrong")
    server.index.calibrate(later, max_error=0.001)
    page.goto(f"{server.url}/#view=recognise")
    choose(page, "Choose photos", [file("b.png", encoded(picture("b", noise=0), "PNG"))])
    expect(page.get_by_role("article", name="b.png")).to_contain_text("Not sure")
