"""Ruins the quickstart in real JupyterLab, undoes that, and writes the picture and the animation.

Run it with `make images`.
"""

import io
import re
import shutil
import tempfile
import time

from PIL import Image, ImageOps
from playwright.sync_api import expect, sync_playwright

from harness.jupyter import PATIENCE, REPO, Notebook, Server, launch_chromium

QUICKSTART = REPO / "notebooks/01-quickstart.ipynb"
IMAGES = REPO / "docs/images"
GIF_WIDTH, GIF_BYTES = 900, 2_000_000
FRAME_MS, HOLD_MS = 110, 900
MARGIN = 14
OUTLINE = "({style}) => { style.outline = '3px solid #e69f00'; style.outlineOffset = '-3px'; }"
NO_OUTLINE = "element => { element.style.outline = ''; element.blur(); }"


class Camera:
    """Takes a frame every few steps, so that the film is the same on a slow machine."""

    def __init__(self, notebook):
        self.notebook, self.dashboard = notebook, notebook.dashboard()
        self.frames, self.durations = [], []

    def photo(self):
        image = Image.open(io.BytesIO(self.dashboard.screenshot())).convert("RGB")
        return ImageOps.expand(image, MARGIN, "white")

    def shoot(self, duration=FRAME_MS):
        self.frames.append(self.photo())
        self.durations.append(duration)

    def step(self):
        found = re.search(r"step ([\d,]+)", self.dashboard.locator(".tw-position").inner_text())
        return int(found[1].replace(",", "")) if found else 0

    def film(self, steps, every=20):
        due = self.step()
        end = due + steps
        while (step := self.step()) < end and "Running" in self.state().inner_text():
            if step >= due:
                self.shoot()
                due = step + every
            time.sleep(0.02)

    def skip_to(self, step):
        self.notebook.page.mouse.move(0, 0)
        while self.step() < step:
            time.sleep(0.02)

    def type_rate(self, text):
        box = self.dashboard.get_by_role("textbox", name="Learning rate")
        box.fill(text)
        box.evaluate(OUTLINE)
        self.shoot(HOLD_MS)
        box.press("Enter")
        box.evaluate(NO_OUTLINE)

    def state(self):
        return self.dashboard.locator(".tw-state")

    def press(self, name, then=None):
        button = self.notebook.button(name)
        outline = button.element_handle()
        outline.evaluate(OUTLINE)
        self.shoot(HOLD_MS // 2)
        button.click()
        self.notebook.page.mouse.move(0, 0)
        outline.evaluate(NO_OUTLINE)
        if then:
            expect(self.state()).to_contain_text(then)

    def save(self, path):
        size = self.frames[0].width, max(frame.height for frame in self.frames)
        height = round(size[1] * GIF_WIDTH / size[0])
        # The frames are quantized as one strip. With one palette, each stores only what changed.
        strip = Image.new("RGB", (GIF_WIDTH, height * len(self.frames)))
        boxes = [(0, top, GIF_WIDTH, top + height) for top in range(0, strip.height, height)]
        for frame, box in zip(self.frames, boxes, strict=True):
            sheet = Image.new("RGB", size, "white")
            sheet.paste(frame)
            strip.paste(sheet.resize((GIF_WIDTH, height), Image.Resampling.LANCZOS), box)
        first, *rest = map(strip.quantize(255, dither=Image.Dither.NONE).crop, boxes)
        first.save(path, save_all=True, append_images=rest, duration=self.durations, loop=0)
        assert path.stat().st_size < GIF_BYTES, f"{path} is too large: film fewer frames."


def steer(notebook):
    notebook.command("notebook:run-all-cells", wait=False)
    camera = Camera(notebook)
    camera.dashboard.scroll_into_view_if_needed()
    expect(camera.state()).to_contain_text("Running")
    notebook.button("Next phase").click()  # past the cautious warm-up
    camera.skip_to(150)
    camera.film(100, every=12)
    camera.type_rate("1")
    expect(camera.state()).to_contain_text("Paused")  # by the alarm
    camera.shoot(2 * HOLD_MS)
    # Go on regardless, to show that the network does not recover by itself.
    end = camera.step() + 90
    while camera.step() < end:
        camera.press("Resume", then="Running")
        camera.film(end - camera.step(), every=12)
    camera.press("Pause", then="Paused")
    camera.shoot(HOLD_MS)
    camera.press("Undo")
    expect(notebook.button("Redo")).to_be_enabled()
    camera.shoot(2 * HOLD_MS)
    camera.press("Resume", then="Running")
    camera.film(250, every=15)
    camera.press("Pause", then="Paused")
    camera.shoot(2 * HOLD_MS)
    camera.frames[-1].save(IMAGES / "dashboard.png", optimize=True)
    camera.save(IMAGES / "steering.gif")


def main():
    expect.set_options(timeout=PATIENCE * 1000)
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        shutil.copy(QUICKSTART, server.root)
        with sync_playwright() as playwright:
            browser = launch_chromium(playwright)
            options = {"name": QUICKSTART.name, "size": (1500, 2600), "scale": 1.5}
            with Notebook(browser, server, **options) as notebook:
                steer(notebook)


if __name__ == "__main__":
    main()
