"""Headless Chromium, which can resolve no host."""

import os
import shutil

import pytest

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ^NOTFOUND",  # With the older ~NOTFOUND, it still probes a public IPv6 address.
    "--remote-debugging-pipe",
)


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not browser or not driver:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This needs chromium and chromedriver on PATH.")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for flag in (*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium's sandbox refuses root.
        options.add_argument("--no-sandbox")
    # Given the driver's path, Selenium never runs its manager, which would download one and send statistics.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        session.get("about:blank")  # Away from the start page, which loads resources of its own.
        yield session
