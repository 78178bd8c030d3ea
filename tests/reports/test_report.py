"""`report.html`, as text and in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker.reports.ranking import Job
from stoker.reports.sweep import report_sweep

from fixtures import table

HOSTILE = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "{{ 7 * 7 }}" + "w" * 99]


def hostile_run():
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    np.savez("a.npz", x=x, y=np.array(HOSTILE * 20))
    stoker.run(
        "data=arrays", "data.root=a.npz", "model.width=4", "trainer.max_epochs=1", "run_dir=r"
    )
    return Path("r/report.html").read_text("utf-8")


def test_a_page_has_every_part_and_names_stay_text():
    page = hostile_run()
    parts = ("data=arrays", "val_accuracy", "Nothing was left out", "samples a second")
    assert all(part in page for part in (*parts, "as the model saw it", "Scores by class"))
    assert page.count("taken for") == len(table("r/mistakes.csv")) > 0
    assert "<script" not in page and "<img src=x" not in page and "{{ 7 * 7 }}" in page


@pytest.mark.plots
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_pages_open_offline_and_fit_a_wide_and_a_narrow_window():
    from playwright.sync_api import sync_playwright

    hostile_run()
    result = {"status": "finished", "speed": {"samples_per_s": 1.0}}
    report_sweep([Job(str(n), [f"loader.x={x}"], result) for n, x in enumerate(HOSTILE)], Path())
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, events = browser.new_page(offline=True), []
        for name in ("request", "dialog", "console", "pageerror"):
            page.on(name, lambda event: events.append(getattr(event, "url", event)))
        for path in (Path("r/report.html").absolute(), Path("report.html").absolute()):
            events.clear()
            page.goto(path.as_uri())
            assert [url for url in events if not str(url).startswith("data:")] == [path.as_uri()]
            assert all(name in page.inner_text("body") for name in HOSTILE)
            widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert widths and all(widths)
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
