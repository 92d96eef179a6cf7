"""Opens real runs in TensorBoard in headless Chromium, and checks that its dashboards show them.

    pip install tensorboard playwright
    python tests/browser/check_tensorboard.py FOLDER

It needs chromium on PATH. FOLDER gets the runs, which a second call reuses, and the screenshots.
"""

import argparse
import contextlib
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from trainalgo.algos import SCARF, SlotAttentionTraining, SupervisedTraining
from trainalgo.data import VideoOptions, load_dataset, load_videos
from trainalgo.models import MLP, SlotModel

HOST, SECONDS = "127.0.0.1", 30
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)
RATES = (0.003, 0.02)
CELLS_BESIDE = """(cells, name) => {
    const middle = (box) => (box.top + box.bottom) / 2;
    const height = (cell) => middle(cell.getBoundingClientRect());
    const first = cells.find((cell) => cell.innerText.trim() === name);
    const beside = (cell) => cell !== first && Math.abs(height(cell) - height(first)) < 10;
    return cells.filter(beside).map((cell) => cell.innerText).join(" ");
}"""


def train(runs):
    digits = load_dataset("digits")
    clips = load_videos("sprites", options=VideoOptions(clips=4, image_size=16, frames=2))
    slots = SlotModel(iterations=1, predictor_heads=0)
    algos = {
        f"supervised-{rate}": SupervisedTraining(
            runs / f"supervised-{rate}", digits, 64, MLP(10), learning_rate=rate, epochs=5
        )
        for rate in RATES
    }
    algos["pretext"] = SCARF(runs / "pretext", digits, 128, MLP(None, norm="batch"), epochs=3)
    algos["slots"] = SlotAttentionTraining(runs / "slots", clips, 4, slots, epochs=3, pictures=1)
    for algo in algos.values():
        algo.run()
    return algos


@contextlib.contextmanager
def tensorboard(runs):
    with socket.socket() as free:
        free.bind((HOST, 0))
        port = free.getsockname()[1]
    flags = ["--logdir", runs, "--host", HOST, "--port", str(port)]
    server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags])
    try:
        deadline = time.monotonic() + SECONDS
        while True:
            with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
                break
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("TensorBoard did not start.")
            time.sleep(0.2)
        yield f"http://{HOST}:{port}"
    finally:
        server.terminate()
        server.wait()


def scalars(page, url, algos):
    """The card of a curve lists each run's last value."""
    page.goto(f"{url}/?tagFilter=validation/(accuracy|loss|fg_ari)$#timeseries")
    for name, algo in algos.items():
        card = page.locator("scalar-card").filter(has_text="validation/loss").first
        row = card.locator("tb-data-table-content-row").filter(has_text=name)
        expect(row).to_be_visible()
        assert_shows(row.inner_text(), algo.history["validation/loss"].iloc[-1], algo.step)


def images(page, url, algos):
    page.goto(f"{url}/?tagFilter=validation_#timeseries")
    for tag in ("overview", "slots", "attention", "animation"):
        card = page.locator("image-card").filter(has_text=f"validation_{tag}").first
        card.scroll_into_view_if_needed()
        expect(card.locator("img")).to_have_js_property("complete", True)
        expect(card.locator("img")).not_to_have_js_property("naturalWidth", 0)


def hyperparameters(page, url, algos):
    """A row for each run, with its settings and its last metrics."""
    page.goto(f"{url}/#hparams")
    table = page.locator("tf-hparams-table-view")
    page.get_by_role("checkbox", name="validation/accuracy", exact=True).click()
    expect(table.get_by_text("validation/accuracy")).to_be_attached()
    for rate in RATES:
        name = f"supervised-{rate}"
        expect(table.get_by_text(name)).to_be_visible()
        # The grid has no rows in the DOM, so a row is the cells at one height.
        row = table.locator("vaadin-grid-cell-content").evaluate_all(CELLS_BESIDE, name)
        assert_shows(row, rate, 64, algos[name].history["validation/accuracy"].iloc[-1])


def projector(page, url, algos):
    page.goto(f"{url}/#projector")
    frame = page.frame_locator("main iframe").frame_locator("iframe")
    rows = algos["pretext"].dataset.rows("validation")
    expect(frame.locator("span.numDataPoints")).to_have_text(str(rows))
    expect(frame.locator("span.dim")).to_have_text("64")
    expect(frame.locator("#scatter canvas").first).to_be_visible()
    expect(frame.locator("#metadata-file")).to_contain_text("metadata.tsv")


def text(page, url, algos):
    page.goto(f"{url}/#text")
    expect(page.get_by_text(re.compile(r"8,970 parameters")).first).to_be_visible()


def assert_shows(text, *values):
    shown = [float(word) for word in re.findall(r"\d+\.?\d*(?:e[-+]\d+)?", text.replace(",", ""))]
    for value in values:
        assert any(abs(x - value) <= 1e-3 * value for x in shown), f"{value} is not in {text!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    chromium = next(filter(None, map(shutil.which, BROWSERS)), None)
    if chromium is None:
        sys.exit(f"None of {', '.join(BROWSERS)} is on PATH. Install Chromium.")
    algos, failed = train(folder / "runs"), []
    expect.set_options(timeout=1000 * SECONDS)
    with tensorboard(folder / "runs") as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for check in (scalars, images, hyperparameters, text, projector):
            page = browser.new_page(viewport={"width": 1600, "height": 1000})
            page.route(lambda target: not target.startswith(url), lambda route: route.abort())
            try:
                check(page, url, algos)
                print(f"{check.__name__}: shown")
            except Exception as error:
                failed.append(check.__name__)
                print(f"{check.__name__}: FAILED: {error}")
            page.wait_for_timeout(2000)  # curves are drawn on a worker, after the page is ready
            page.screenshot(path=folder / f"{check.__name__}.png")
            page.close()
    sys.exit(f"Not shown: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
