"""Pages in real browsers, from file://, at two sizes. Selenium drives them, since Playwright needs its own Firefox."""

import functools
import json
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

SIZES = {"desktop": (1280, 800), "phone": (390, 720)}
PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
SETTINGS = [
    pytest.param((name, size), id=f"{name}-{size}", marks=pytest.mark.slow) for name in PROGRAMS for size in SIZES
]
WATCH = """() => {
    window.faults = [];
    addEventListener("error", (event) => faults.push(event.message ?? event.target.outerHTML.slice(0, 99)), true);
    addEventListener("unhandledrejection", (event) => faults.push(`${event.reason}`));
    addEventListener("securitypolicyviolation", (event) => faults.push(event.blockedURI));
}"""


def start(name, downloads):
    """No host's name resolves in either."""
    browser, driver = map(shutil.which, PROGRAMS[name])
    if not (browser and driver):
        pytest.skip(f"no {' and '.join(PROGRAMS[name])} on the PATH")
    options = webdriver.ChromeOptions() if name == "chromium" else webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = browser, True
    options.add_argument("--headless")
    if name == "chromium":
        for flag in (
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--host-resolver-rules=MAP * ^NOTFOUND",
        ):
            options.add_argument(flag)
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
        started = webdriver.Chrome(options, webdriver.ChromeService(driver))
    else:
        preferences = {"browser.download.folderList": 2, "browser.download.dir": str(downloads)}
        preferences |= {"browser.download.alwaysOpenPanel": False, "network.dns.disabled": True}
        for pair in preferences.items():
            options.set_preference(*pair)
        started = webdriver.Firefox(options, webdriver.FirefoxService(driver))
    started.script.pin(WATCH)
    return started


class Page:
    def __init__(self, driver, downloads, size):
        self.driver, self.downloads, self.size, self.is_phone = driver, downloads, SIZES[size], size == "phone"

    def open(self, path):
        self.check()
        self.driver.get(Path(path).resolve().as_uri())
        self.settle()
        return self

    def check(self):
        """The page fetched nothing, had no error, ran none of a user's text, and is no wider than the screen."""
        if self.driver.current_url.startswith("file:"):
            fetched = self.evaluate("performance.getEntriesByType('resource').map((it) => it.name)")
            assert [url for url in fetched if not url.startswith(("data:", "blob:"))] == []
            assert self.evaluate("[faults, window.ran, innerWidth]") == [[], None, self.size[0]]
            assert self.evaluate("document.documentElement.scrollWidth") <= self.size[0]

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def script(self, expression):
        """In the page's own scope, whose constants Firefox hides from `evaluate`."""
        return json.loads(
            self.driver.script.execute(f"async () => JSON.stringify(await ({expression}) ?? null)")["value"]
        )

    def settle(self):
        """Until two frames are drawn."""
        self.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def until(self, condition):
        return WebDriverWait(self.driver, 15, poll_frequency=0.05).until(lambda _: condition())

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def find_all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector):
        return self.evaluate("arguments[0].innerText", self.find(selector))

    def texts(self, selector):
        return self.evaluate("arguments[0].map((it) => it.innerText)", self.find_all(selector))

    def box(self, selector):
        """Left, top, right and bottom, on the screen."""
        box = self.evaluate("arguments[0].getBoundingClientRect().toJSON()", self.find(selector))
        return [box[side] for side in ("left", "top", "right", "bottom")]

    def shows(self, selector):
        """Whether all of it is on the screen."""
        left, top, right, bottom = self.box(selector)
        return -1 < left < right < self.size[0] + 1 and -1 < top < bottom < self.size[1] + 1

    def click(self, selector):
        self.find(selector).click()
        self.settle()

    def choose(self, selector, label):
        Select(self.find(selector)).select_by_visible_text(label)
        self.settle()

    def press(self, keys):
        self.actions().send_keys(keys).perform()
        self.settle()

    def actions(self):
        return webdriver.ActionChains(self.driver, duration=0)

    def drag(self, *paths):
        """A pointer for each path of points: fingers on a phone, or if there are several. One point is a tap."""
        builder, kind = ActionBuilder(self.driver), "touch" if self.is_phone or len(paths) > 1 else "mouse"
        builder.devices[:] = [PointerInput(kind, f"{kind}{number}") for number in range(len(paths))]
        for pointer, (first, *rest) in zip(builder.devices, paths, strict=True):
            pointer.create_pointer_move(0, round(first[0]), round(first[1]))
            pointer.create_pointer_down(button=0)
            for x, y in rest:
                pointer.create_pointer_move(20, round(x), round(y))
            pointer.create_pointer_up(0)
        builder.perform()
        self.settle()

    def download(self, selector, target):
        self.click(selector)

        def finished():
            files = list(self.downloads.iterdir())
            return len(files) == 1 and files[0].suffix == Path(target).suffix and files[0].stat().st_size and files[0]

        return Path(shutil.move(self.until(finished), target))

    def forget(self):
        """What the browser keeps for the page that is open."""
        self.evaluate("localStorage.clear()")


@pytest.fixture(scope="module")
def browsers(tmp_path_factory):
    drivers = []

    @functools.cache
    def started(name):
        drivers.append(start(name, downloads := tmp_path_factory.mktemp("downloads")))
        return drivers[-1], downloads

    yield started
    for driver in drivers:
        driver.quit()


@pytest.fixture(params=SETTINGS)
def page(request, browsers):
    name, size = request.param
    driver, downloads = browsers(name)
    viewport = dict(zip(("width", "height"), SIZES[size], strict=True))
    driver.browsing_context.set_viewport(driver.current_window_handle, viewport=viewport)
    yield (page := Page(driver, downloads, size))
    try:
        page.check()
    finally:
        if driver.current_url.startswith("file:"):
            page.forget()
        driver.get("about:blank")
