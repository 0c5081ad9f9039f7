"""Clicks through the report in Chromium."""

import csv
import os
import random
import re
import shutil
from contextlib import contextmanager

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from product import ROOT, made_up, recorded, whole_case
from qfsdp_matrix.analysis import questions, words
from qfsdp_matrix.analysis.table import COLUMNS, NOT_RUN, WORKS, Table
from qfsdp_matrix.report.page import html
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import Results

NF4 = "bitsandbytes/nf4/fsdp2/before"
LOST = f"{NF4}/base/w2/checkpoint"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def report(folder, *runs):
    loaded = [run if isinstance(run, Results) else files.load(run) for run in runs]
    folder.mkdir(exist_ok=True)
    (folder / "index.html").write_text(html.render(loaded), encoding="utf-8")
    return (folder / "index.html").as_uri()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    names = "full.json", "sweep/oldest.json", "gpu.json"
    return report(tmp_path_factory.mktemp("site"), *map(recorded, names))


@contextmanager
def opened(browser):
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    context.close()
    assert errors == []


@pytest.fixture
def page(browser):
    with opened(browser) as page:
        yield page


@pytest.fixture(scope="module")
def loaded(browser, url):
    with opened(browser) as page:
        page.goto(url)
        yield page


@pytest.fixture
def site(loaded):
    """The page of the recorded runs, which takes seconds to load and so is shared."""
    loaded.set_viewport_size({"width": 1280, "height": 720})
    loaded.emulate_media(color_scheme="light")
    return loaded


def copied(page, button):
    page.get_by_role("button", name=button).click()
    expect(page.locator("p", has=page.get_by_role("button", name=button))).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def pick_run(page, text):
    page.get_by_text("Other runs").click()
    page.locator("footer a", has_text=text).click()


def go(page, path):
    """To another view of the open page, which is far quicker than loading it again."""
    page.evaluate(
        "path => { history.replaceState(null, '', '#' + path); draw(); scrollTo(0, 0); }", path
    )


def test_the_front_page_is_the_table_and_a_row_opens_on_what_it_showed(site):
    go(site, "")
    expect(site.locator(".format").first).to_have_text("bitsandbytes load_in_4bit with nf4")
    expect(site.locator("main")).not_to_contain_text("Best")
    expect(site.locator(".about-fix")).to_contain_text(re.compile("fix -- .*pip install"))
    expect(site.locator("header")).not_to_contain_text("2.13")
    expect(site.locator("footer")).to_contain_text("torch 2.13")
    site.locator(".why summary").first.click()
    site.get_by_text("A whole script, for LoRA").click()
    assert "shardable.from_pretrained(" in copied(site, "Copy the script")
    site.locator("td.fix a").first.click()
    expect(site.locator("h1")).to_have_text(f"{NF4}/accelerate+shardable/w2")
    expect(site.locator("td .status:not(.pass)")).to_have_count(0)
    expect(site.locator("td .pass")).to_have_count(12)


def test_what_was_not_run_together_keeps_its_red_and_has_no_green(site):
    go(site, "?q=QLoRA bf16 gradient checkpointing FSDP2")
    expect(site.locator("#verdict")).to_contain_text(
        re.compile(r"Not as it is.* \d+ silently wrong")
    )
    expect(site.locator(".marks td:not(.fix) .pass")).to_have_count(0)
    expect(site.locator(".why").first).to_contain_text("Not run like this")
    for typed in ("AQLM LoRA", "bake bread", "Unsloth FSDP2"):
        site.get_by_label("Search").fill(typed)
        expect(site.locator("#verdict")).to_contain_text("no verdict")
        expect(site.locator(".rows")).to_have_count(0)


SHOWN = """texts => texts.map((text) => {
  const { verdict, rows, mended, untried } = reply(understand(text));
  const marks = (own) => own.filter(Boolean).map((mark) => mark.word);
  const shown = [...Map.groupBy(rows, (row) => row.format).values()].flat();
  return [verdict, mended.length, untried.length,
    shown.map((row) => [row.format.recipe, row.fsdp, row.way, marks(row.marks), marks(row.fixed)])];
})"""


def test_the_page_gives_the_rows_and_the_verdict_that_explain_does(site):
    listed = csv.DictReader((ROOT / "tests/data/questions.csv").read_text().splitlines())
    typed = [row["question"] for row in listed]
    typed += ["bnb/nf4", "nf4 or int8 without offload", "constructor é 8 bit", "nf4 offload=False"]
    runs = [recorded(name) for name in ("full.json", "sweep/oldest.json", "gpu.json")]
    spellings, table, dice = words.spellings(runs), Table(runs[0]), random.Random(0)
    for _ in range(200):
        kinds = dice.sample(
            ["library", "way", "fsdp", "use", "option", "option"], dice.randrange(4)
        )
        own = ([s for s, w in spellings.items() if w.kind == kind] for kind in ["format", *kinds])
        typed.append(" ".join(map(dice.choice, own)))
    go(site, "")
    for text, shown in zip(typed, site.evaluate(SHOWN, typed), strict=True):
        reply = questions.reply(questions.understand(text, spellings), table)
        rows = [
            [row.setup.recipe, row.setup.fsdp, row.setup.way]
            + [[own[c].word for c in COLUMNS if c in own] for own in (row.marks, row.fixed)]
            for row in reply.rows
        ]
        counts = [len(reply.with_fix(word)) for word in (WORKS, NOT_RUN)]
        assert shown == [reply.verdict, *counts, rows], text


def test_literal_text_comes_first_and_a_status_is_a_search_word(site):
    go(site, "")
    for text in "Error(s) in loading state_dict", "self.fake_quant is False":
        count = sum(text in cell.message for cell in recorded("full.json").cells)
        assert 300 < count < 1000
        site.get_by_label("Search").fill(text)
        expect(site.locator("#found h2")).to_have_text(f"{count} cells")
    go(site, "findings?status=wrong&backend=torchao")
    every = site.locator("article h2").all_text_contents()
    go(site, "findings?q=silently wrong torchao")
    assert site.locator("article h2").all_text_contents() == every
    assert len(every) >= 16


def test_a_findings_page_has_its_own_cause(site):
    go(site, "findings?q=torchao/nf4/op")
    site.locator("article", has_text="NF4Tensor's clone").locator("h2 a").click()
    expect(site.locator(".lead")).to_contain_text("NF4Tensor's clone does not keep the bits")
    expect(site.locator("main")).not_to_contain_text("float8")


def test_memory_has_sorted_bars_against_one_baseline(page, tmp_path):
    cells = whole_case("control/float_lora/fsdp2/before/base/w2", share=1)
    cells |= whole_case("mine/wide/fsdp2/before/base/w2", share=0.5, error=0.5)
    cells |= whole_case("mine/half/fsdp2/before/base/w2", share=0.9, checkpoint="wrong")
    cells |= whole_case(half := "mine/half/fsdp2/before/shardable/w2", share=0.25)
    cells[f"{half}/memory"]["metrics"]["float_bytes_per_rank"] = 500  # its own model is bfloat16
    page.goto(report(tmp_path, made_up(tmp_path / "r.json", cells)) + "#memory")
    rows = [re.compile(r"mine half8\.01%.*works.*with fix"), re.compile(r"mine wide16\.050%")]
    expect(page.locator(".bars tbody tr")).to_have_text(rows)
    expect(page.locator("main")).to_contain_text("from the float model's")


def test_a_bug_report_has_its_findings_script_and_the_command_for_its_own_cell(site):
    go(site, f"{LOST}")
    text = copied(site, "Copy a bug report")
    assert sum(script.strip() in text for script in recorded("full.json").scripts.values()) == 1
    assert f"pip install .\nqfsdp-matrix run {LOST} --device cpu" in text


def test_from_the_table_to_a_bug_report(site):
    go(site, "?q=load_in_4bit nf4 FSDP2 plain torch")
    expect(site.locator("#device")).to_have_text("CPU only")
    site.locator("tbody", has_text=re.compile("with nf4FSDP2")).locator("summary").click()
    site.get_by_role("link", name="Every scenario and check").click()
    site.locator(f'table a[href^="#{LOST}?"]').click()
    expect(site.locator("main")).to_contain_text("Tolerance")
    assert copied(site, "Copy the command") == f"qfsdp-matrix run {LOST} --device cpu"
    text = copied(site, "Copy a bug report")
    for part in (
        f"### {LOST}",
        "It shows the same fault in bitsandbytes/",
        "bitsandbytes 0.50.2",
        "**Expected:**",
        "**Actual:** wrong",
    ):
        assert part in text
    site.locator("p", has_text="Nearest set-up").get_by_role("link").click()
    expect(site.locator("h1")).to_have_text(LOST.replace("base", "shardable"))
    expect(site.locator(".lead")).to_contain_text("works")


def test_no_silent_fault_hides_behind_a_green(site):
    go(site, "?q=nf4 bf16 storage plain torch")
    own = site.locator("tbody", has_text="with nf4 and bfloat16 storage")
    trains = own.locator('td[data-column="Trains"]')
    expect(trains).to_have_text([re.compile("wrong numbers"), re.compile("works")])
    own.locator("summary").last.click()
    expect(own).to_contain_text(re.compile("Wrong .* with "))


def test_search_finds_cells_and_lives_in_the_address(page, url):
    page.goto(url)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    while page.evaluate("document.activeElement.id") != "filter-q":
        page.keyboard.press("Tab")
    page.keyboard.type("bnb fp4")
    page.reload()
    expect(page.locator(".format")).to_contain_text("load_in_4bit with fp4")
    page.get_by_label("Search").fill(LOST)
    expect(page.locator("#found li")).to_have_text([re.compile(LOST)])
    page.goto(f"{url}#ops?q=new_zeros torchao")
    expect(page.locator(".ops thead")).to_contain_text("new_zeros")
    expect(page.locator(".ops thead")).not_to_contain_text("transpose")


def test_a_filter_leaves_only_what_was_asked_for(page, tmp_path):
    cells = whole_case("a/int8/fsdp2/before/base/w2") | whole_case("a/int8/fsdp1/before/base/w2")
    cells |= whole_case("a/int8/fsdp2/before/moe/w2", forward="crash")
    cells |= whole_case("b/int8/fsdp2/before/base/w2", forward="crash")
    address = report(tmp_path, made_up(tmp_path / "r.json", cells))
    page.goto(f"{address}#findings?status=crash")
    expect(page.locator("article")).to_have_count(2)
    page.get_by_label("Library").select_option("a")
    expect(page.locator("article")).to_have_text([re.compile("a/int8/fsdp2/before/moe")])


def test_another_run_shows_its_cells_and_says_what_it_lacks(site):
    go(site, "?q=native int8 hsdp fsdp2")
    pick_run(site, "GPU")
    expect(site.locator("#verdict")).to_contain_text("Not tested")
    expect(site.locator(".marks .pass")).to_have_count(0)
    site.get_by_role("link", name="Findings").click()
    expect(site.get_by_role("status")).to_contain_text("of control, native")
    expect(site.get_by_role("status")).to_contain_text(
        re.compile("Not run: .*bitsandbytes.*torchao")
    )
    expect(site.locator("#stack")).not_to_contain_text("0.50.2")


def test_a_cell_that_depends_on_the_processor_says_so(site):
    go(site, f"{NF4}/base/w2/inference")
    expect(site.locator(".card")).to_contain_text("depends on the processor")
    go(site, f"{NF4}/shardable/w2/inference")
    expect(site.locator(".card")).not_to_contain_text("processor")


@pytest.fixture
def releases(tmp_path):
    def release(version, **changes):
        cells = whole_case("mine/a/fsdp2/before/base/w2", **changes)
        return made_up(
            tmp_path / f"{len(changes)}.json", cells, packages={"torch": "2", "mine": version}
        )

    return (
        release("1.9"),
        release("1.10", resume="wrong"),
        release("1.10", forward="error", resume="wrong"),
    )


def test_a_link_keeps_its_run_when_others_join(page, tmp_path, releases):
    page.goto(report(tmp_path, *releases[1:]) + "#mine/a/fsdp2/before/base/w2/forward")
    link = page.url
    report(tmp_path, *reversed(releases))
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator(".lead")).to_contain_text("works")
    expect(page.locator("#stack")).to_contain_text("mine 1.10")
    assert len(set(page.locator("footer a").all_text_contents())) == 3


def test_releases_are_of_one_run_against_an_older_one(page, tmp_path, releases):
    page.goto(report(tmp_path, *releases[1::-1], releases[2]) + "#releases")
    expect(page.locator("#upgrade")).to_have_text("mine 1.9 → 1.10")
    expect(page.locator(".card h2")).to_have_text(re.compile("works → ≠ wrong mine a: resume"))
    page.locator(".runs th a").nth(2).click()
    expect(page.locator(".card h2")).to_have_text(re.compile("works → ✕ error mine a: forward"))
    expect(page.get_by_text("this run", exact=True)).to_have_count(1)
    expect(page.locator("select")).to_have_count(0)


def test_a_finding_has_its_versions(site):
    go(site, f"{LOST}")
    site.get_by_role("link", name="Every cell with this cause").click()
    rows = site.get_by_label("This finding in each run").locator("tbody tr")
    expect(rows.nth(0)).to_have_text(re.compile("bitsandbytes 0.50.2affected"))
    expect(rows.nth(1)).to_have_text(re.compile("bitsandbytes 0.49.0another fault"))
    expect(rows).to_have_count(2)
    expect(site.locator("main")).not_to_contain_text("0.51.0")  # which no run has


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 320)])
def test_views_are_accessible_and_fit_the_screen(site, scheme, width):
    site.emulate_media(color_scheme=scheme)
    site.set_viewport_size({"width": width, "height": 568})
    go(site, "?q=qlora fsdp2 cpu offload")
    expect(site.locator("#verdict")).to_be_in_viewport(ratio=1)
    views = "?q=bnb fp4", LOST, "findings?q=awq", "ops?q=nf4_", "memory?q=fp8"
    for path in (*views, "hqq/int4/fsdp2/before", "releases?q=fp4"):
        go(site, path)
        found = Axe().run(site)
        assert found.violations_count == 0, f"{path}: {found.generate_report()}"
    for path in ("", NF4, LOST, "findings", "ops", "memory", "releases"):
        go(site, path)
        assert site.evaluate("document.documentElement.scrollWidth") <= width, path


def test_small_things(page, tmp_path):
    long = "an_adapter_with_a_very_long_name" * 4
    cells = {f"mine/int8/fsdp2/before/base/w{size}/forward": "pass" for size in (2, 4)}
    cells[f"{long}/int8/op/to"] = "wrong"
    address = report(tmp_path, made_up(tmp_path / "r.json", cells, False, {"planned": 40}))
    page.goto(f"{address}#mine/int8/fsdp2/before")
    expect(page.locator("tbody th")).to_have_text(["base w2, w4"])
    expect(page.locator("#warnings")).to_contain_text("3 of 40 cells ran")
    page.goto(f"{address}#ops")
    assert page.locator(".ops tbody th").bounding_box()["width"] < 400
    page.goto(f"{address}#findings")
    expect(page.locator(".card")).to_contain_text("1 cell:")


def test_a_message_stays_text(page, tmp_path):
    attack = "</script><img src=x onerror='window.hit=1'><!--"
    cell = "mine/int8/fsdp2/before/base/w2/forward"
    cells = {cell: {"status": "error", "message": attack, "traceback": attack}}
    address = report(tmp_path, made_up(tmp_path / "r.json", cells, packages={"torch": attack}))
    for path in (cell, "findings", ""):
        page.goto(f"{address}#{path}")
        expect(page.locator("main")).to_contain_text(attack)
    assert page.locator("img").count() == 0


def test_a_use_whose_checks_did_not_all_run_is_not_green(page, tmp_path):
    cells = whole_case("mine/int8/fsdp2/before/base/w2", training_loop=None)
    page.goto(report(tmp_path, made_up(tmp_path / "r.json", cells)))
    expect(page.locator('td[data-column="Infers"]')).to_contain_text("works")
    expect(page.locator('td[data-column="Trains"]')).to_contain_text("not run")


def test_a_pasted_error_finds_its_finding_in_any_run(site):
    go(site, "")
    for pasted, finds in {
        "[rank3]: ValueError: Must flatten tensors with uniform dtype but got torch.float16 and"
        " torch.int8": "refuses integer weights",
        "[rank0]: RuntimeError: Only Tensors of floating point and complex dtype can require"
        " gradients": "Seen on CPU only: torch 2.",
        "AttributeError: 'DTensor' object has no attribute 'quant_state'": "merge=True",
    }.items():
        site.get_by_label("Search").fill(pasted)
        expect(site.locator("#pasted")).to_contain_text(finds)
        expect(site.locator(".rows")).to_have_count(0)


@pytest.mark.parametrize("case", ["fsdp2/before/mixed_bf16", "fsdp1/before/base"])
def test_the_nearest_is_the_same_set_up_with_shardable(site, case):
    go(site, f"bitsandbytes/nf4/{case}/w2/checkpoint")
    nearest = site.locator("p", has_text="Nearest set-up").get_by_role("link")
    expect(nearest).to_have_text(re.compile(f"bitsandbytes/nf4/{case[:5]}/before/.*shardable/"))


def test_a_phone_shows_the_failure_first(site):
    site.set_viewport_size({"width": 375, "height": 667})
    go(site, f"{NF4}")
    expect(site.locator("#why .wrong").first).to_be_in_viewport()
    assert site.locator("td .wrong").first.bounding_box()["x"] < 375


def test_a_filter_stays_in_sight_in_a_run_that_cannot_meet_it(site):
    go(site, "findings?backend=hqq")
    pick_run(site, "GPU")
    expect(site.get_by_label("Library")).to_have_value("hqq")


def test_releases_show_a_new_reason_under_their_own_device(page, tmp_path):
    cell = "mine/a/fsdp2/before/base/w2/forward"
    runs = [
        made_up(tmp_path / name, {cell: {"status": "error", "message": name}}, device=device)
        for name, device in {"KeyError": "cuda", "OSError": "cpu", "TypeError": "cpu"}.items()
    ]
    page.goto(report(tmp_path, *runs) + "#releases")
    page.locator(".runs th a").nth(2).click()
    expect(page.get_by_role("status")).to_contain_text("1 more still fail, for a new reason")
    expect(page.locator(".card")).to_contain_text("Now: mine: TypeError")
    expect(page.locator("#device")).to_have_text("CPU only")


def test_missing_ops_are_found_by_the_class_in_the_error(site):
    go(site, "ops?q=Int8Tensor")
    expect(site.locator("li", has_text="torchao/int8_weight_only")).to_contain_text("aten.split")
    expect(site.locator(".legend")).to_contain_text(re.compile(r"\* A pass.*A blank square"))
