"""Opens a page in headless Chromium, for screenshots and tests."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from selenium.webdriver import Chrome, ChromeOptions, ChromeService

from ..errors import UsageError

WIDTH, HEIGHT = 1360, 900


def chromium() -> Chrome:
    """A context manager. It takes the installed browser, where Selenium left to itself would download one."""
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        raise UsageError("chromium and chromedriver must be on PATH; on Debian, install chromium and chromium-driver")
    options = ChromeOptions()
    options.binary_location = browser
    for flag in ("--headless=new", "--disable-dev-shm-usage", "--disable-gpu", "--hide-scrollbars"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium's sandbox cannot start as root, as in a container.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    opened = Chrome(options, ChromeService(driver))
    resize(opened, WIDTH, HEIGHT)
    return opened


def resize(browser: Chrome, width: int, height: int) -> None:
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def visit(browser: Chrome, page: Path, view: str = "") -> None:
    """Returns once the charts are drawn. `view` is the part of the address after `#`."""
    browser.get(f"{page.resolve().as_uri()}#{view}")
    browser.execute_async_script("render().then(arguments[0])")


def screenshot(page: Path, picture: Path) -> None:
    picture.parent.mkdir(parents=True, exist_ok=True)
    with chromium() as browser:
        visit(browser, page)
        picture.write_bytes(browser.get_screenshot_as_png())
