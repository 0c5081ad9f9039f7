"""Clicks through the report in Chromium."""

import os
import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from product import ROOT, made_up
from qfsdp_matrix.report.formats import write
from qfsdp_matrix.results import files

NF4 = "bitsandbytes/nf4/fsdp2/before"
LOST = f"{NF4}/base/w2/checkpoint"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def report(folder, *paths):
    return write([files.load(path) for path in paths], "html", folder).as_uri()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    names = "full.json", "sweep/oldest.json", "gpu.json"
    return report(tmp_path_factory.mktemp("site"), *(ROOT / "reports" / name for name in names))


@pytest.fixture
def page(browser):
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    context.close()
    assert errors == []


def test_from_the_first_screen_to_a_bug_report(page, url):
    page.goto(url)
    expect(page.locator("#stack")).to_contain_text("CPU only")
    square = page.locator(f'a.square[href="#{NF4}"]')
    expect(square).to_contain_text("train works")
    expect(square).to_contain_text("checkpoint wrong")
    square.click()
    page.locator(f'table a[href="#{LOST}"]').click()
    expect(page.locator("main")).to_contain_text("scales")
    expect(page.locator("main")).to_contain_text("Tolerance")
    page.get_by_role("button", name="Copy a bug report").click()
    expect(page.get_by_role("status")).to_contain_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert f"qfsdp-matrix run {LOST} --device cpu" in copied
    assert "bitsandbytes 0.50.2" in copied
    page.locator("p", has_text="Nearest set-up").get_by_role("link").click()
    expect(page.locator(".lead")).to_contain_text("works")


def test_search_works_by_keyboard_and_lives_in_the_address(page, url):
    page.goto(url)
    for key in ("Tab", "Enter", "Tab", "Tab"):  # skip the header, and pass the silent faults' link
        page.keyboard.press(key)
    page.keyboard.type("torchao nf4")
    expect(page.locator("a.square")).to_have_count(4)
    page.reload()
    expect(page.locator("a.square")).to_have_count(4)


def test_every_view_has_its_content(page, url):
    for path, text in {
        "findings?status=wrong&backend=modelopt": "AWQ",
        "ops": "aten.split.Tensor",
        "memory": "Error against the float model",
        "releases?from=1&to=0&q=bitsandbytes": "changed status",
        "torchao/nothing": "Not in this run",
    }.items():
        page.goto(f"{url}#{path}")
        expect(page.locator("main")).to_contain_text(text)
    page.goto(f"{url}#?run=2")
    expect(page.locator("#stack .device")).to_contain_text("GPU")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 375)])
def test_views_are_accessible_and_fit_the_screen(page, url, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    views = "?q=int8_", NF4, LOST, "findings?q=awq", "ops?q=nf4_", "memory?q=fp8", "releases?q=fp4"
    for path in views:
        page.goto(f"{url}#{path}")
        found = Axe().run(page)
        assert found.violations_count == 0, f"{path}: {found.generate_report()}"
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path


def test_a_message_stays_text(page, tmp_path):
    attack = "</script><img src=x onerror='window.hit=1'><!--"
    cell = "mine/int8/fsdp2/before/base/w2/forward"
    cells = {cell: {"status": "error", "message": attack, "traceback": attack}}
    address = report(tmp_path, made_up(tmp_path / "r.json", cells, packages={attack: attack}))
    for path in (cell, "findings"):
        page.goto(f"{address}#{path}")
        expect(page.locator("main")).to_contain_text(attack)
    assert page.locator("img").count() == 0


def test_a_use_whose_checks_did_not_all_run_is_not_green(page, tmp_path):
    cells = {
        f"mine/int8/fsdp2/before/base/w2/{c}": "pass" for c in ("forward", "inference", "backward")
    }
    page.goto(report(tmp_path, made_up(tmp_path / "r.json", cells)))
    expect(page.locator("a.square")).to_contain_text("infer works")
    expect(page.locator("a.square")).to_contain_text("train untested")
