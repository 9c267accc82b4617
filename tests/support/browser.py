"""Drives the console in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from support.servers import wait_until

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *["--no-sandbox"] * (os.geteuid() == 0),  # it will not start as root otherwise
]


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.run(script, selector)

    def text(self, selector):
        return self.texts(selector)[-1]

    def wait_for(self, selector):
        wait_until(lambda: self.texts(selector))

    def press(self, *keys):
        """Types wherever the focus is."""
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def fill(self, **fields):
        for name, value in fields.items():
            (field := self.find(f"[name={name}]")).clear()
            field.send_keys(str(value))

    def open_afresh(self, url):
        """In a new tab, since a tab keeps its conversation."""
        old = self.driver.current_window_handle
        self.driver.switch_to.new_window("tab")
        new = self.driver.current_window_handle
        self.driver.switch_to.window(old)
        self.driver.close()
        self.driver.switch_to.window(new)
        self.emulate(1200, 760, "light")
        self.driver.get(url)

    def choose(self, value):
        self.find(f"label:has([value={value}])").click()

    def send(self, prompt, **settings):
        """The reply's text, once it has ended."""
        replies = len(self.texts(".reply"))
        self.fill(**settings, prompt=prompt + "\n")
        wait_until(lambda: len(self.texts(".reply[aria-busy=false]")) > replies)
        return self.text(".reply")

    def tap(self, element):
        script = "const {x, y} = arguments[0].getClientRects()[0]; return {x: x + 6, y: y + 8}"
        for kind, points in ("touchStart", [self.run(script, element)]), ("touchEnd", []):
            self.driver.execute_cdp_cmd(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": points}
            )

    def become_a_phone(self):
        self.emulate(360, 740, "light")
        self.driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})

    def emulate(self, width, height, scheme):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def complaints(self):
        """Script errors, failed requests and breaches of the page's policy, since last asked."""
        log = self.driver.get_log("browser")
        return [entry["message"] for entry in log if entry["level"] == "SEVERE"]


@contextmanager
def browsing(url):
    chromium, chromedriver = map(shutil.which, ("chromium", "chromedriver"))
    if not (chromium and chromedriver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in _FLAGS:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        page = Page(driver)
        page.emulate(1200, 760, "light")
        driver.get(url)
        yield page
