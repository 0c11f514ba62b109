"""The page of each kind of model with each verdict, read in a browser as a user would."""

import json
import re
import shlex
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import decoders
import translators
from calib_cli.group import cli
from graphs import noise, residual_cnn, save, save_feeds
from programs.conftest import app as app

GRAPH, LANGUAGE = "run model.onnx --data data --layers quick", "run decoder --data text.txt"
TEXTS = "run translator --data prompts.txt --effort fast"
PROGRAM = "run app/models --data app/data -o app/out"
# A command, and the user's samples for the advice that needs some.
CASES = {
    ("graph", "passed"): (f"{GRAPH} --min-sqnr 20", None),
    ("graph", "failed"): (f"{GRAPH} --aim 5 --min-sqnr 39", None),
    ("graph", "undecided"): (f"{GRAPH} --effort fast --eval few", "data"),
    ("language", "passed"): (LANGUAGE, None),
    ("language", "failed"): ("compare decoder/model.onnx damaged/model.onnx --data text.txt", "other's text.txt"),
    ("language", "undecided"): (f"{LANGUAGE} --eval short.txt", "other's text.txt"),
    ("texts", "passed"): (TEXTS, None),
    ("texts", "failed"): ("run translator --data prompts.txt --max-size 1kB", None),
    ("texts", "undecided"): (f"{TEXTS} --eval few.txt", "prompts.txt"),
    ("program", "passed"): (f"{PROGRAM} --effort fast", None),
    ("program", "failed"): (f"{PROGRAM} --max-size 1kB", None),
    ("program", "undecided"): (f"{PROGRAM} --effort fast --eval app/few", "app/more"),
}
UNITS = {"bytes": 1, "kB": 1e3, "MB": 1e6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, app):
    root, rng = tmp_path_factory.mktemp("families"), np.random.default_rng(0)
    save(residual_cnn(rng), root)
    for name, count in (("data", 96), ("few", 3)):
        save_feeds(noise(rng, 1, 3, 8, 8, count=count), root / name)
    decoders.write_folder(root / "decoder")
    damaged = decoders.decoder()
    weight = max(damaged.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) / 2).tobytes()
    decoders.write_folder(root / "damaged", model=damaged)
    for seed, (name, passages) in enumerate((("text.txt", 20), ("other's text.txt", 20), ("short.txt", 2))):
        decoders.write_text(root / name, passages * decoders.CONTEXT, seed)
    translators.write_folder(root / "translator")
    translators.write_prompts(root / "prompts.txt", 40)
    translators.write_prompts(root / "few.txt", 3, seed=1)
    shutil.copytree(app.data.parent, root / "app")
    shutil.copytree(app.data, root / "app/few", ignore=lambda _, names: sorted(names)[3:])
    (root / "app/more").mkdir()
    for file in app.data.iterdir():
        np.save(root / "app/more" / f"other{file.name}", np.load(file) * 1.1)
    return root


def ran(command):
    result = CliRunner().invoke(cli, shlex.split(command)[1:], catch_exceptions=False)
    assert result.exit_code in (0, 1), result.output
    return json.loads(Path("report.json").read_text(encoding="utf-8")), " ".join(result.stdout.split())


def numbers(text):
    return [float(found.replace(",", "")) for found in re.findall(r"\d[\d,]*\.?\d*(?:e-\d+)?", text)]


def size_in(text):
    number, unit = re.search(r"([\d.]+) (bytes|kB|MB)", text).groups()
    return float(number) * UNITS[unit]


@pytest.mark.parametrize(("family", "outcome"), CASES)
def test_the_page_agrees_with_itself_reads_whole_and_its_commands_keep_their_word(folder, show, family, outcome):
    command, samples = CASES[family, outcome]
    with chdir(folder):
        program = f"-- {shlex.quote(sys.executable)} app/app.py app/models {{files}}" * (family == "program")
        report, summary = ran(f"calib {command} --threads 1 --report report.html --report report.json {program}")
        screen = {"viewport": {"width": 390, "height": 800}, "permissions": ["clipboard-read", "clipboard-write"]}
        page = show(Path("report.html").read_bytes(), **screen)

        assert report["outcome"] == page.inner_text("h1 .word") == outcome
        check_verdict(page, report, summary)
        check_figures(page, report["comparison"], summary)
        check_commands(page, report, samples)
        check_reads_whole(page, 390)
        page.set_viewport_size({"width": 700, "height": 800})
        page.emulate_media(media="print")
        check_reads_whole(page, 700)
        assert page.locator("details li:not(:visible)").count() == 0


def check_verdict(page, report, summary):
    headline = page.inner_text(".headline")
    assert summary.startswith(f"{report['outcome'].upper()} {headline}")
    worst = [check for check in report["checks"] if check["outcome"] == report["outcome"]]
    if not report["passed"]:
        assert headline.endswith(worst[0]["detail"])
        assert page.locator(".checks li").first.locator(".quiet").inner_text() == worst[0]["detail"]
    if report["outcome"] == "undecided":
        needed, more = numbers(page.inner_text("#doubt"))
        assert needed == max(check["samples_needed"] for check in worst) == report["comparison"]["samples"] + more
        assert needed in numbers(page.inner_text("#next"))


def check_figures(page, comparison, summary):
    cards = page.eval_on_selector_all(
        ".figures .card", "cards => cards.map(c => [...c.children].map(e => e.innerText))"
    )
    figures = {label: (value, detail) for label, value, detail in cards}
    for label in ("Size", "Memory", "Latency", "Integer kernels", "Weights"):
        assert " ".join([label, *figures[label]]) in summary

    value, detail = figures["Latency"]
    speedup = numbers(value)[0] ** (-1 if "slower" in value else 1)
    assert speedup == pytest.approx(numbers(detail)[0] / numbers(detail)[1], rel=0.02)
    assert speedup == pytest.approx(comparison["speedup"], rel=0.01)
    if "Decoding speed" in figures:
        assert numbers(figures["Decoding speed"][0])[0] == pytest.approx(1000 / numbers(detail)[1], rel=0.01)
    value, detail = figures["Size"]
    before, after = map(size_in, detail.split(" to "))
    assert numbers(value)[0] == pytest.approx(before / after, rel=0.02)
    if page.locator("#plans").count():
        assert size_in(page.inner_text("#plans .written [data-label=Size]")) == after
        assert numbers(page.inner_text("#plans .written [data-label=Speed]")) == numbers(figures["Latency"][0])

    on_integers = page.locator("#layers [data-label=Integer]").all_inner_texts()
    assert figures["Integer kernels"][0] == f"{on_integers.count('yes')} of {len(on_integers)}"
    assert sum(map(int, page.locator("[data-label=Count]").all_inner_texts())) == on_integers.count("no")
    shares = page.locator("#layers [data-label='Share of error']").all_inner_texts()
    assert sorted(set(shares) - {"-"}) == sorted(set(page.locator(".harm:not(.time) span").all_inner_texts()))
    assert (
        page.evaluate("""() => [...document.querySelectorAll("table")].flatMap((table) =>
        [...table.tHead.rows[0].cells]
            .filter((th) => [...table.tBodies[0].rows].every((r) => /^-?$/.test(r.cells[th.cellIndex].innerText)))
            .map((head) => head.textContent))""")
        == []
    )


def check_commands(page, report, samples):
    """Each offer of the advice, and each other plan, is copied and run."""
    offers = page.locator("#next li:has(.copy), #plans tr:has(.copy)").all()
    assert offers or report["passed"]
    tried, plans = set(), {path: path.read_bytes() for path in Path().glob("*.offer-*")}
    for offer in offers:
        if offer.locator("input").count():
            assert offer.locator(".copy").is_disabled()
            offer.locator("input").fill(samples)
        offer.locator(".copy").click()
        offer.get_by_text("Copied").wait_for()
        if (command := page.evaluate("navigator.clipboard.readText()")) in tried:
            continue
        tried.add(command)
        for path, text in plans.items():  # a new search removes them
            path.write_bytes(text)
        after, promise = ran(command)[0], offer.inner_text().replace(command, "")
        assert after["passed"] or "not known until it has run" in promise, command
        if "kB" in promise:
            size = size_in(promise.rpartition("The model stays")[2])
            assert after["comparison"]["quantized_model"]["bytes"] == pytest.approx(size, rel=0.1)
        if report["quantization"] is None:
            assert (after["passed"], after["settings"]["eval"]) == (True, report["settings"]["data"])


def check_reads_whole(page, width):
    """Nothing lies past the edge, or needs scrolling sideways."""
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (
        page.evaluate("""() => [...document.querySelectorAll("main :is(.card, .scroll, .flags, td, th)")]
        .filter((part) => part.scrollWidth > part.clientWidth + 1 || part.getBoundingClientRect().right > innerWidth)
        .map((part) => part.textContent)""")
        == []
    )
