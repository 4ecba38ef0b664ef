"""The dashboard in a stock Firefox, which Playwright cannot drive but Mozilla's Marionette can."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress

import pytest
from marionette_driver import By, Keys, Wait, errors
from marionette_driver.geckoinstance import DesktopInstance, GeckoInstance
from marionette_driver.marionette import Marionette
from mozprofile import Profile

from harness.jupyter import PATIENCE, Server
from tests.jupyter.client import SETUP

pytestmark = pytest.mark.frontend

FIT = "run = make().fit(data, data, epochs=100, paused=True)"
CONNECTED = """return window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel
    ?.connectionStatus === "connected" && !document.querySelector("#jupyterlab-splash")"""
# The share of the first chart's columns that hold a coloured pixel, which only a curve has.
CURVE_WIDTH = """
const canvas = document.querySelector(".tw-card canvas");
const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
const columns = new Set();
for (let i = 0; i < data.length; i += 4) {
    const rgb = data.slice(i, i + 3);
    const coloured = data[i + 3] > 128 && Math.max(...rgb) - Math.min(...rgb) > 80;
    if (coloured) columns.add((i / 4) % canvas.width);
}
return columns.size / canvas.width;
"""


@pytest.fixture
def firefox(tmp_path):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Firefox is not on PATH.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Mozilla's own settings for tests turn off updates, telemetry and welcome pages.
    quiet = {**GeckoInstance.required_prefs, **DesktopInstance.desktop_prefs}
    profile = Profile(str(tmp_path / "profile"), preferences={**quiet, "marionette.port": port})
    process = subprocess.Popen(
        [program, "--headless", "--marionette", "--no-remote", "--profile", profile.profile],
        env={**os.environ, "HOME": str(tmp_path)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        driver = Marionette("127.0.0.1", port=port, startup_timeout=PATIENCE)
        driver.start_session()
        driver.set_window_rect(width=1400, height=1400)
        yield driver
        driver.delete_session()
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()
        process.wait()


def test_firefox_steers_a_run_and_draws_its_chart(firefox, tmp_path):
    def script(source):
        return firefox.execute_script(source, sandbox=None)

    def until(condition):
        passing = [errors.NoSuchElementException, errors.StaleElementException]
        return Wait(firefox, PATIENCE, ignored_exceptions=passing).until(lambda _: condition())

    def part(selector):
        return firefox.find_element(By.CSS_SELECTOR, selector)

    def click(name):
        path = f"//*[contains(@class, 'tw-dashboard')]//button[normalize-space()='{name}']"
        until(lambda: firefox.find_element(By.XPATH, path).is_enabled())
        firefox.find_element(By.XPATH, path).click()

    with Server(tmp_path) as server:
        firefox.navigate(server.address(server.write([SETUP, FIT])))
        until(lambda: script(CONNECTED))
        script("jupyterapp.commands.execute('notebook:run-all-cells')")
        until(lambda: part(".tw-state").text == "Paused")
        click("Step")
        until(lambda: "step 1" in part(".tw-position").text)
        assert script(CURVE_WIDTH) < 0.3

        rate = part(".tw-dashboard .tw-number input[type=text]")
        rate.send_keys(Keys.CONTROL, "a")
        rate.send_keys("0.05", Keys.ENTER)
        until(lambda: "learning rate 0.1 → 5e-2" in part(".tw-dashboard").text)
        click("Resume")
        until(lambda: part(".tw-state").text == "Finished")
        until(lambda: "step 200" in part(".tw-position").text)
        until(lambda: script(CURVE_WIDTH) > 0.6)
        assert part(".tw-card canvas").is_displayed()
