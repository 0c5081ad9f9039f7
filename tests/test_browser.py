"""Clicks through the report in Chromium."""

import csv
import os
import re
import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from product import ROOT, made_up, recorded, whole_case
from qfsdp_matrix.analysis.questions import understand
from qfsdp_matrix.report import html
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


@pytest.fixture
def page(browser):
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    context.close()
    assert errors == []


def square(page, setup):
    return page.locator(f'a.square[href^="#{setup}?"]')


def copied(page, button):
    page.get_by_role("button", name=button).click()
    expect(page.locator("p", has=page.get_by_role("button", name=button))).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def pick_run(page, text):
    page.locator("#filter-run").select_option(
        page.locator("#filter-run option", has_text=text).get_attribute("value")
    )


def test_the_first_screen_answers_by_purpose(page, url):
    page.goto(url)
    page.get_by_label("Library").select_option("bitsandbytes")
    expect(page.locator("#best")).to_contain_text("with shardable")
    expect(page.locator("#silent")).to_contain_text("saving: silently wrong")
    expect(page.locator("#silent")).to_contain_text("shardable cures it")
    page.locator("#cured summary").first.click()
    assert "shardable.from_pretrained(" in copied(page, "Copy the script")
    page.get_by_role("link", name="Training", exact=True).click()
    page.get_by_label("Library").select_option("torchao")
    expect(page.locator("#works")).to_contain_text("kernels were emulated")
    expect(page.locator("#cured")).to_contain_text("None.")


def test_from_the_matrix_to_a_bug_report(page, url):
    page.goto(f"{url}#matrix")
    expect(page.locator("#stack")).to_contain_text("CPU only")
    expect(square(page, NF4)).to_contain_text("LoRA works")
    expect(square(page, NF4)).to_contain_text("save wrong")
    square(page, NF4).click()
    page.locator(f'table a[href^="#{LOST}?"]').click()
    expect(page.locator("main")).to_contain_text("Tolerance")
    assert copied(page, "Copy the command") == f"qfsdp-matrix run {LOST} --device cpu"
    text = copied(page, "Copy a bug report")
    for part in (
        f"### {LOST}",
        "It shows the same fault in bitsandbytes/",
        "bitsandbytes 0.50.2",
        "**Expected:**",
        "**Actual:** wrong",
    ):
        assert part in text
    page.locator("p", has_text="Nearest set-up").get_by_role("link").click()
    expect(page.locator("h1")).to_have_text(LOST.replace("base", "shardable"))
    expect(page.locator(".lead")).to_contain_text("works")


def test_no_silent_fault_hides_behind_a_green(page, url):
    page.goto(f"{url}#matrix")
    own = square(page, "bitsandbytes/nf4_bf16_storage/fsdp1/before")
    for text in ("LoRA works", "mixed_fp16"):
        expect(own).to_contain_text(text)
    expect(square(page, "bitsandbytes/nf4_bf16_storage/fsdp2/before")).to_contain_text("on GPUs")


def test_search_finds_cells_and_lives_in_the_address(page, url):
    page.goto(url)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    while page.evaluate("document.activeElement.id") != "filter-q":
        page.keyboard.press("Tab")
    page.keyboard.type("bnb fp4")
    page.reload()
    expect(page.locator("#best")).to_contain_text("load_in_4bit with fp4")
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
    page.goto(f"{address}#matrix?status=crash")
    expect(page.locator("a.square .status")).to_have_text(
        [re.compile("in moe"), re.compile("in base")]
    )
    page.get_by_label("Scenario").select_option(label="plain torch")
    expect(page.locator("a.square")).to_have_count(1)
    expect(page.locator("main")).to_contain_text("Also in other scenarios: a mixture of experts")
    page.goto(f"{address}#matrix?backend=a")
    expect(page.locator("a.square")).to_have_count(2)


def test_another_run_shows_its_cells_and_says_what_it_lacks(page, url):
    page.goto(f"{url}#matrix?scenario=moe")
    pick_run(page, "GPU")
    expect(page.locator("main")).to_contain_text("did not try it with a mixture of experts")
    expect(square(page, "native/int8/fsdp2/before")).to_contain_text("infer works")
    page.get_by_role("link", name="Findings").click()
    expect(page.get_by_role("status")).to_contain_text("of control, native")
    expect(page.get_by_role("status")).to_contain_text(re.compile("Not run: bitsandbytes.*torchao"))
    expect(page.locator("#stack details > span")).not_to_contain_text("0.50.2")


def test_a_cell_that_depends_on_the_processor_says_so(page, url):
    page.goto(f"{url}#{NF4}/base/w2/inference")
    expect(page.locator(".card")).to_contain_text("depends on the processor")
    page.goto(f"{url}#{NF4}/shardable/w2/inference")
    expect(page.locator(".card")).not_to_contain_text("processor")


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
    expect(page.locator("#stack details > span")).to_contain_text("mine 1.10")
    assert len(set(page.locator("#filter-run option").all_text_contents())) == 3


def test_releases_go_from_old_to_new_and_follow_the_picker(page, tmp_path, releases):
    page.goto(report(tmp_path, *releases) + "#releases")
    expect(page.locator("#upgrade")).to_have_text("mine 1.9 → 1.10")
    expect(page.locator(".card h2")).to_have_text(re.compile("works → ≠ wrong mine a: resume"))
    page.locator("#filter-run").select_option(index=2)
    expect(page.locator(".card h2")).to_have_text(re.compile("works → ✕ error mine a: forward"))


def test_memory_is_one_plot_that_shows_what_works(page, tmp_path):
    cells = whole_case("mine/good/fsdp1/before/base/w2")
    cells |= whole_case("mine/bad/fsdp1/before/base/w2", backward="wrong")
    cells |= whole_case("mine/unsaved/fsdp1/before/base/w2", checkpoint="wrong")
    cells |= whole_case("mine/good/fsdp2/after/base/w2", error=0.5)
    page.goto(report(tmp_path, made_up(tmp_path / "r.json", cells)) + "#memory")
    expect(page.locator(".dot")).to_have_attribute("href", re.compile("mine/good/fsdp1"))
    expect(page.locator(".figures tbody tr")).to_have_count(3)
    page.get_by_label("Set-up").select_option("fsdp2/after")
    expect(page.locator(".dot")).to_have_count(1)
    expect(page.locator(".figures")).to_contain_text("50%")


def test_a_finding_has_its_versions(page, url):
    page.goto(f"{url}#{LOST}")
    page.get_by_role("link", name="Every cell with this cause").click()
    rows = page.get_by_label("This finding in each run").locator("tbody tr")
    expect(rows.nth(0)).to_have_text(re.compile("bitsandbytes 0.50.2affected"))
    expect(rows.nth(1)).to_have_text(re.compile("bitsandbytes 0.49.0another fault"))
    expect(rows).to_have_count(2)
    expect(page.locator("main")).to_contain_text("One of its cells was run on both ends")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 320)])
def test_views_are_accessible_and_fit_the_screen(page, url, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 568})
    page.goto(url)
    expect(page.locator("#best")).to_be_in_viewport(ratio=1)
    views = "?q=nf4_", "matrix?q=int8_t", LOST, "findings?q=awq", "ops?q=nf4_", "memory?q=fp8"
    for path in (*views, "hqq/int4/fsdp2/before", "releases?q=fp4"):
        page.goto(f"{url}#{path}")
        found = Axe().run(page)
        assert found.violations_count == 0, f"{path}: {found.generate_report()}"
    for path in ("", "matrix", NF4, LOST, "findings", "ops", "memory", "releases"):
        page.goto(f"{url}#{path}")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path


def test_small_things(page, tmp_path):
    long = "an_adapter_with_a_very_long_name" * 4
    cells = {f"mine/int8/fsdp2/before/base/w{size}/forward": "pass" for size in (2, 4)}
    cells[f"{long}/int8/op/to"] = "wrong"
    address = report(tmp_path, made_up(tmp_path / "r.json", cells, False, {"planned": 40}))
    page.goto(f"{address}#mine/int8/fsdp2/before")
    expect(page.locator("tbody th")).to_have_text(["base w2, w4"])
    expect(page.locator("#stack")).to_contain_text("3 of 40 cells ran")
    page.goto(f"{address}#ops")
    assert page.locator(".ops tbody th").bounding_box()["width"] < 400
    page.goto(f"{address}#findings")
    expect(page.locator(".card")).to_contain_text("1 cell:")


def test_a_message_stays_text(page, tmp_path):
    attack = "</script><img src=x onerror='window.hit=1'><!--"
    cell = "mine/int8/fsdp2/before/base/w2/forward"
    cells = {cell: {"status": "error", "message": attack, "traceback": attack}}
    address = report(tmp_path, made_up(tmp_path / "r.json", cells, packages={"torch": attack}))
    for path in (cell, "findings"):
        page.goto(f"{address}#{path}")
        expect(page.locator("main")).to_contain_text(attack)
    assert page.locator("img").count() == 0


def test_a_use_whose_checks_did_not_all_run_is_not_green(page, tmp_path):
    cells = whole_case("mine/int8/fsdp2/before/base/w2", training_loop=None)
    page.goto(report(tmp_path, made_up(tmp_path / "r.json", cells)) + "#matrix")
    expect(page.locator("a.square")).to_contain_text("infer works")
    expect(page.locator("a.square")).to_contain_text("LoRA untested")


def test_no_green_label_is_on_a_set_up_that_is_wrong_in_the_chosen_scenario(page, url):
    page.goto(f"{url}#?scenario=accelerate%2Bprequantized")
    expect(page.locator("#best")).to_contain_text(re.compile("Silently wrong.*least harmful"))
    expect(page.locator("#best")).not_to_contain_text("Best")
    page.goto(f"{url}#?backend=bitsandbytes&fsdp=fsdp2")
    expect(page.locator("#works")).to_contain_text("None.")
    expect(page.locator("#silent h3").first).to_contain_text("load_in_4bit with nf4, under FSDP2")


def test_adapters_that_do_not_load_are_listed_with_whose_fault_it_is(page, url):
    page.goto(f"{url}#?scenario=accelerate&fsdp=fsdp1&for=lora")
    expect(page.locator("#silent h2")).to_have_text("Silently wrong (5)")
    for text in ("saving adapters: silently wrong", "The fault is peft's", "Use FSDP2."):
        expect(page.locator("#silent .card").first).to_contain_text(text)


def test_a_bug_report_has_its_findings_script(page, url):
    cell, script = next(iter(recorded("full.json").scripts.items()))
    page.goto(f"{url}#{cell}")
    text = copied(page, "Copy a bug report")
    assert text.startswith(f"### {cell}:")
    assert text.count(script.strip()) == 1


def test_the_page_understands_a_question_as_explain_does(page, url):
    rows = csv.DictReader((ROOT / "tests/data/questions.csv").read_text().splitlines())
    typed = [row["question"] for row in rows]
    typed += [
        "bnb/nf4",
        "AWQ",
        "modelopt AWQ",
        "nf4 or int8 without offload",
        "constructor é 8 bit",
    ]
    runs = [recorded(name) for name in ("full.json", "sweep/oldest.json", "gpu.json")]
    page.goto(url)
    for text in typed:
        ours, theirs = understand(text, runs), page.evaluate("text => understand(text)", text)
        assert [word["say"] for word in theirs["words"]] == [word.say for word in ours.words]
        assert (theirs["recipes"], theirs["aside"]) == (ours.recipes, ours.aside)
        assert theirs["untested"] == ours.untested
        assert theirs["scenarios"] == ours.scenarios(runs[0].run.roles)


def test_the_search_answers_first_and_only_what_was_asked(page, url):
    page.goto(url)
    search, cards = page.get_by_label("Search"), page.locator(".columns h3")
    search.fill("QLoRA")
    expect(page.locator("#silent .card").first).to_contain_text("with nf4, under FSDP2, with accel")
    page.locator("#filter-fsdp").select_option("fsdp2")
    expect(cards.first).to_be_in_viewport()
    assert "FSDP1" not in "".join(cards.all_text_contents())
    expect(page.locator("#found")).to_have_count(0)
    for typed, each_has in {
        "load_in_4bit": "load_in_4bit",
        "gradient checkpointing": "gradient checkpointing",
        "nf4 accelerate": "accelerate",
        "fp4": "load_in_4bit with fp4",
        "saving": "FSDP2",
    }.items():
        search.fill(typed)
        assert {each_has in text for text in cards.all_text_contents()} == {True}, typed
    for typed in ("GPTQ LoRA", "bake bread"):
        search.fill(typed)
        expect(page.locator("#best")).to_contain_text("no verdict")
        expect(cards).to_have_count(0)


def test_a_pasted_error_finds_its_finding_in_any_run(page, url):
    page.goto(url)
    for pasted, finds in {
        "[rank3]: ValueError: Must flatten tensors with uniform dtype but got torch.float16 and"
        " torch.int8": "refuses integer weights",
        "[rank0]: RuntimeError: Only Tensors of floating point and complex dtype can require"
        " gradients": "Seen on CPU only: torch 2.",
        "AttributeError: 'DTensor' object has no attribute 'quant_state'": "merge=True",
    }.items():
        page.get_by_label("Search").fill(pasted)
        expect(page.locator("#pasted")).to_contain_text(finds)
        expect(page.locator(".columns")).to_have_count(0)


@pytest.mark.parametrize("case", ["fsdp2/before/mixed_bf16", "fsdp1/before/base"])
def test_the_nearest_is_the_same_set_up_with_shardable(page, url, case):
    page.goto(f"{url}#bitsandbytes/nf4/{case}/w2/checkpoint")
    nearest = page.locator("p", has_text="Nearest set-up").get_by_role("link")
    expect(nearest).to_have_text(re.compile(f"bitsandbytes/nf4/{case[:5]}/before/.*shardable/"))


def test_a_phone_shows_the_failure_first(page, url):
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto(f"{url}#{NF4}")
    expect(page.locator("#why .wrong").first).to_be_in_viewport()
    assert page.locator("td .wrong").first.bounding_box()["x"] < 375


def test_the_scenario_menu_has_words(page, url):
    page.goto(url)
    options = page.locator("#filter-scenario option").all_text_contents()
    assert "the same data on every rank" in options
    assert [text for text in options if re.search(r"_(?!orig|params)|\+", text)] == []


def test_the_best_trade_offs_are_named_and_lead_to_their_set_ups(page, url):
    page.goto(f"{url}#memory")
    dynamic = page.locator('.dot[href^="#torchao/int8_dynamic/"]')
    expect(dynamic).to_have_text("+")
    expect(dynamic).to_have_attribute("title", re.compile("with shardable: 29\\.\\d%"))
    expect(page.locator(".axis")).to_have_text([re.compile("Error"), re.compile("Memory")])
    first = page.locator("#trade-offs a").first.get_attribute("href")
    page.locator(".dot.best", has_text="1").click()
    assert page.url.endswith(first)


def test_a_filter_stays_in_sight_in_a_run_that_cannot_meet_it(page, url):
    page.goto(f"{url}#findings?backend=hqq")
    pick_run(page, "GPU")
    expect(page.get_by_label("Backend")).to_have_value("hqq")


def test_releases_show_a_new_reason_under_their_own_device(page, tmp_path):
    cell = "mine/a/fsdp2/before/base/w2/forward"
    runs = [
        made_up(tmp_path / name, {cell: {"status": "error", "message": name}}, device=device)
        for name, device in {"KeyError": "cuda", "OSError": "cpu", "TypeError": "cpu"}.items()
    ]
    page.goto(report(tmp_path, *runs) + "#releases?from=1&to=2")
    expect(page.get_by_role("status")).to_contain_text("1 more still fail, for a new reason")
    expect(page.locator(".card")).to_contain_text("Now: mine: TypeError")
    expect(page.locator("#stack .device")).to_have_text("CPU only")


def test_missing_ops_are_found_by_the_class_in_the_error(page, url):
    page.goto(f"{url}#ops?q=Int8Tensor")
    expect(page.locator("li", has_text="torchao/int8_weight_only")).to_contain_text("aten.split")
    expect(page.locator(".legend")).to_contain_text(re.compile(r"\* A pass.*A blank square"))
