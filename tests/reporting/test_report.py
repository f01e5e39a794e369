# ruff: noqa: RUF001
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import typer.main

from cinn_ray.backends.gpu.families import gpu_target
from cinn_ray.backends.gpu.sources import join_sources
from cinn_ray.backends.registry import backend_for
from cinn_ray.cli.main import app
from cinn_ray.errors import DatabaseError, UsageError
from cinn_ray.formats.fusion_record import FusionRecord
from cinn_ray.formats.records import Binary, KernelRecord, Timing, Trial
from cinn_ray.formats.versions import REVISION
from cinn_ray.reporting import sources
from cinn_ray.reporting.bytes_moved import bytes_moved
from cinn_ray.storage import plans, tuning_results
from cinn_ray.storage.connection import Database
from cinn_ray.storage.raw_sql import digest
from cinn_ray.storage.serving import PlanEntry
from tests.helpers import only_info, planned
from tests.storage.released import unpack
from tests.storage.samples import execute
from tests.triton_kernels import negate_files

CPU, GPU = "cpu:x86-64-v3", "cuda:sm_90"
NAMES = ["<script>document.title='ran'</script>", "=1+1", "[bold]", "'; DROP TABLE kernels; --"]
MARKUP = "\"></pre></title></svg><img src=x onerror=document.title='ran'>"
ROW_SUM = "(float[n,m] x) => (float[n] y) <int64[1] axes = {1}> { y = ReduceSum<keepdims=0>(x, axes) }"
TWO_GROUPS = "(double[n,8] x, double[8,8] w) => (double[n,8] y) { a = Exp(x) b = MatMul(a, w) y = Neg(b) }"
SMALL, WIDE, TALL, LARGE = "S=5..16,R=5..16", "S=5..16,R=257..1024", "S=1025..4096,R=5..16", "S=1025..4096,R=257..1024"


def tuned(bucket, time, default, points=((8, 8),), source="", device="A CPU"):
    binary = Binary(f"{bucket} {time}".encode(), source)
    return KernelRecord(bucket, "tuned", {"unroll": 4}, binary, Timing(time, default, points, 2, device), 8)


def untimed(bucket, status="untuned", source=""):
    return KernelRecord(bucket, status, {}, Binary(f"{bucket} {source}".encode(), source))


def add_model(db, name, text, input_name="x"):
    model = planned(text)
    model.plan["inputs"][0]["name"] = input_name
    plans.save_plan(Database(db), PlanEntry(name, digest(text), {}, model.plan), {})
    return [group.unsplit.info for group in model.groups]


def add_kernels(db, info, *kernels, target=CPU, trials=(), hardware=""):
    result = tuning_results.GroupResult(info.text, info.summary, target, kernels, trials, hardware)
    tuning_results.save_groups(Database(db), [result])


def fill(db):
    """A sum of rows with every kind of bucket, and a model that lacks one of its two groups."""
    (row_sum,) = add_model(db, "sum.onnx", ROW_SUM)
    times = [8.0, None, 10.0, 6.0, 2.0, 3.0]
    add_kernels(
        db,
        row_sum,
        untimed("generic"),
        tuned(SMALL, 0.2, 0.8, ((5, 9), (10, 7))),  # 200 and 320 bytes.
        tuned(WIDE, 4.0, 4.0, ((10, 999),)),
        untimed(LARGE, "inherited"),
        untimed("S=4097..16384,R=5..16"),
        trials=[Trial(SMALL, {}, "timed", time) for time in times],
    )
    add_kernels(db, row_sum, untimed("generic"), untimed(SMALL), target=GPU)
    add_kernels(db, add_model(db, "half.onnx", TWO_GROUPS)[0], untimed("generic"), tuned("S=2..4,R=1", 2, 2.4, ((1,),)))
    return row_sum


def report(db, output, *options):
    arguments = ["report", "--db", str(db), "--output", str(output), *options]
    typer.main.get_command(app).main(arguments, standalone_mode=False)
    return output.read_text("utf-8")


class Page:
    def __init__(self, chromium, path):
        self.chromium, self.url = chromium, path.as_uri()
        for log in ("browser", "performance"):
            chromium.get_log(log)
        chromium.get(self.url)

    def each(self, selector, expression="it.textContent.trim().replace(/\\s+/g, ' ')"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(it => {expression})"
        return self.chromium.execute_script(script, selector)

    def rows(self, selector):
        return self.each(f"{selector} tr", "[...it.querySelectorAll('td')].map(cell => cell.textContent.trim())")

    def requests(self):
        events = (json.loads(entry["message"])["message"] for entry in self.chromium.get_log("performance"))
        return [each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"]


@pytest.fixture
def view(chromium, db, tmp_path):
    def view(*options):
        report(db, tmp_path / "page.html", *options)
        return Page(chromium, tmp_path / "page.html")

    return view


def contrast(*colours):
    """As WCAG defines it."""

    def luminance(colour):
        channels = (int(part) / 255 for part in re.findall(r"\d+", colour))
        linear = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in channels)
        return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


# One test for all that needs the browser, so that a run with several workers starts it once.
def test_in_chromium(view, db, subtests):
    checks = check_numbers, check_colours_and_layout, check_names, check_revisions, check_limits
    for check in (*checks, check_sources, check_triton_sources):
        with subtests.test(check.__name__):
            db.unlink(missing_ok=True)
            check(view, db)


def check_numbers(view, db):
    row_sum = f"#g{fill(db).hash}"
    execute(db, f"UPDATE kernels SET pinned = true WHERE bucket = '{WIDE}'")
    page = view()
    assert page.each("#totals dd") == ["2", "2", "3 of 6", "1.69×"]
    assert page.each("#coverage .name") == ["half.onnx", "sum.onnx"]
    assert page.rows("#coverage tbody") == [
        [CPU, "1 / 2", "", "1", "0", "0", "0", "1.20×"],
        [CPU, "1 / 1", "", "2", "1", "1", "1", "2.00×"],
        [GPU, "1 / 1", "", "0", "0", "1", "0", "–"],
    ]
    assert page.each(".lacking") == ["1 / 2"]
    assert page.each("article strong") == ["2.00×", "1.20×"]
    cpu = f"{row_sum} .panel:first-of-type"
    assert page.each(f"{cpu} .heat th") == ["R ≤1K", "R ≤16", "S", "≤16", "≤4K", "≤16K"]
    assert page.rows(f"{cpu} .heat") == [["1.00", "inherited", ""], ["4.00", "", "untuned"], []]
    assert page.each(f"{cpu} .heat .pinned") == ["1.00"]
    # The geometric mean of 200 and 320 bytes in 0.2 µs, and 40,000 bytes in 4 µs.
    assert [row[:7] for row in page.rows(f"{cpu} .kernels tbody")[:2]] == [
        [SMALL, "tuned", "0.2", "0.8", "4.00×", "1.26", "6"],
        [WIDE, "tuned, pinned", "4", "4", "1.00×", "10", "0"],
    ]

    def read_off(chart, axis, position):
        """The value that the axis's own labels give a position."""
        ticks = page.each(f"{cpu} .{chart} text.{axis}", f"[+it.getAttribute('{axis}'), parseFloat(it.textContent)]")
        (start, low), *_, (end, high) = ticks
        return low + (high - low) * (float(position) - start) / (end - start)

    (curve,) = page.each(f"{cpu} .curves g path", "it.getAttribute('d')")
    places = re.findall(r"[\d.]+", curve)
    corners = [read_off("curves", "xy"[number % 2], place) for number, place in enumerate(places)]
    assert corners == pytest.approx([1, 100, 4, 75, 5, 25, 6, 25], rel=0.01)
    dots = page.each(f"{cpu} .bandwidths circle", "it.getAttribute('cy')")
    assert [read_off("bandwidths", "y", dot) for dot in dots] == pytest.approx([0.316, 1.265, 10, 10], rel=0.02)
    assert page.each(f"{row_sum} .panel:last-of-type figure") == []


def check_colours_and_layout(view, db):
    gains = [1.0, 1.019, 1.1, 1.3, 1.5, 9.0]
    kernels = [tuned(f"S={4**n + 1}..{4 ** (n + 1)},R=1", 1, gain) for n, gain in enumerate(gains)]
    add_kernels(db, only_info(ROW_SUM), *kernels, untimed("S=4097..16384,R=1", "inherited"), untimed("S=16385..,R=1"))
    add_model(db, "a_long_name_" * 20, ROW_SUM)
    page, seen = view(), set()
    send = page.chromium.execute_cdp_cmd
    colours = "[getComputedStyle(it).color, getComputedStyle(it).backgroundColor]"
    for scheme in ("dark", "light"):
        send("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]})
        cells = page.each(".heat td", colours)
        assert cells == page.each(".legend li", colours)[:8]
        assert min(contrast(*cell) for cell in cells) >= 4.5
        seen |= {background for _, background in cells}
    assert len(seen) == 16
    send("Emulation.setDeviceMetricsOverride", {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": False})
    page.each("details", "it.open = true")
    (overflow,) = page.each("html", "it.scrollWidth - it.clientWidth")
    send("Emulation.clearDeviceMetricsOverride", {})
    assert overflow == 0


def check_names(view, db):
    for number, name in enumerate(NAMES):
        (info,) = add_model(db, name, ROW_SUM + " " * number, input_name=name)  # The spaces give it a key of its own.
    add_kernels(db, info, tuned(SMALL, 1, 2, source=MARKUP, device=MARKUP), hardware=NAMES[0])
    page = view(*(f"--model={name}" for name in NAMES))
    assert page.each("#coverage .name") == sorted(NAMES)
    assert page.each("#coverage .inputs") == [f"{name}[n, m]" for name in sorted(NAMES)]
    assert page.each("header bdi") == ["kernels.db", *NAMES]
    assert page.each("h4") == [f"{CPU} {NAMES[0]} · {MARKUP}, 2 threads"]
    assert page.each("pre") == [MARKUP]
    assert page.each("script, img") == [] and page.chromium.title == "cinn-ray: kernels.db"
    assert page.requests() == [page.url]
    assert page.chromium.get_log("browser") == []


def check_revisions(view, db):
    (info,) = add_model(db, "sum.onnx", ROW_SUM)
    old_trials = [Trial(SMALL, {}, "timed", 1.0)] * 5
    add_kernels(db, info, *(tuned(each, 1, 9) for each in (SMALL, WIDE, TALL)), trials=old_trials, hardware="L4")
    for table in ("kernels", "trials"):
        execute(db, f"UPDATE {table} SET revision = {REVISION - 1}")
    execute(db, f"UPDATE kernels SET pinned = true WHERE bucket = '{WIDE}'")
    add_kernels(db, info, tuned(SMALL, 1, 3), tuned(WIDE, 1, 2), trials=old_trials[:2], hardware="L4")
    add_kernels(db, info, tuned(SMALL, 1, 1), trials=old_trials[:1], hardware="H100")
    add_kernels(db, info, untimed(TALL))
    page = view()
    assert [each.split()[1] for each in page.each("h4")] == ["H100", "L4"]
    assert [(row[0], row[4], row[6]) for row in page.rows(".kernels tbody")] == [
        *((SMALL, "1.00×", "1"), (TALL, "–", "0")),
        *((SMALL, "3.00×", "2"), (WIDE, "9.00×", "0"), (TALL, "–", "0")),
    ]
    assert page.rows("#coverage tbody") == [[CPU, "0 / 1", "", "2", "0", "1", "1", "3.00×"]]
    assert page.each("article > p")[0].endswith("a later revision: 3")


def check_limits(view, db):
    row_sum = fill(db)
    execute(db, "UPDATE plans SET created_at = '2020-01-01 00:00:00' WHERE model = 'half.onnx'")
    page = view("--max-models=1", "--max-groups=1")
    assert page.each("#coverage .name") == ["sum.onnx"] and page.each("article", "it.id") == [f"g{row_sum.hash}"]
    assert page.each("#totals dd") == ["2", "2", "3 of 6", "1.69×"]
    notices = page.each("section > .notice")
    assert [each.split(",")[0] for each in notices] == ["Left out: 1 of 2 models", "Left out: 1 of 2 groups"]
    assert view("--model=half.onnx").each("#totals dd") == ["1", "1", "1 of 1", "1.20×"]
    page = view("--target=cuda")
    assert [row[:2] for row in page.rows("#coverage tbody")] == [["No kernels", "0 / 2"], [GPU, "1 / 1"]]
    assert page.each("h4") == [GPU]
    assert view("--model=half.onnx", "--target=cuda").each(".notice") == ["No kernel is stored for this selection."]


def check_sources(view, db):
    info, texts = only_info(ROW_SUM), []
    for target, change in ((CPU, {"threads": False}), (GPU, {"vector_bytes": 0})):
        chosen = backend_for(target)
        schedules = (chosen.generic, replace(chosen.generic, **change))
        texts += [chosen.generate(info, schedule, (), ()) for schedule in schedules]
        kernels = untimed(SMALL, source=texts[-2]), untimed(WIDE, source=texts[-1]), untimed(TALL, source=texts[-1])
        add_kernels(db, info, *kernels, target=target)
    page = view()
    assert page.each("details[open]") == [] and len(set(texts)) == 4
    preludes, bodies = (page.each(f"{part} pre", "it.textContent") for part in ("#preludes", ".sources"))
    links = page.each(".sources a", "+it.hash.replace('#prelude', '')")
    assert len(preludes) == 2 and not any("#define" in body for body in bodies)
    assert sorted(preludes[link - 1] + body for link, body in zip(links, bodies, strict=True)) == sorted(texts)


def check_triton_sources(view, db):
    files, manifest = negate_files(gpu_target(GPU))
    add_kernels(db, only_info(ROW_SUM), untimed(SMALL, source=join_sources(files, manifest)), target=GPU)
    page = view()
    (prelude,), (module, own) = (page.each(f"{part} pre", "it.textContent") for part in ("#preludes", ".sources"))
    assert (module, prelude + own) == (files["negate.py"], files["kernel.cu"])
    assert "negate.py" in page.each(".sources p code", "it.textContent")


def test_both_kinds_of_database_give_the_figures_and_neither_a_password_nor_a_folder(any_db, tmp_path, capsys):
    fill(any_db)
    page = report(any_db, tmp_path / "page.html", "--model=sum.onnx", "--target=cpu")
    assert all(figure in page for figure in ("2.00×", f"{SMALL}: 25% after trial 6", f"{WIDE}: 10 GB/s"))
    secret = str(tmp_path) if isinstance(any_db, Path) else re.search(":([^:]+)@", any_db)[1]
    assert secret not in page
    assert capsys.readouterr().out.endswith("1 of 1 models, 1 of 1 groups.\n")


def test_a_released_database_is_read_and_left_as_it_is(db, tmp_path):
    before = unpack(db).read_bytes()
    page = report(db, tmp_path / "page.html")
    assert all(text in page for text in ("packed.onnx", "4 / 4", "2 / 2", "GB/s, from", "% after trial"))
    assert 'lacking">' not in page
    assert db.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "notice"),
    [
        ("UPDATE binaries SET code = 'x'", "This binary has been altered or lost"),
        ("UPDATE fusion_groups SET record = '{'", "record has been altered"),
        ("UPDATE plans SET plan = '{'", "Its plan is damaged"),
    ],
)
def test_damage_is_named_and_the_rest_is_shown(damage, notice, db, tmp_path):
    fill(db)
    assert notice not in report(db, tmp_path / "page.html")
    execute(db, damage)
    page = report(db, tmp_path / "page.html")
    assert notice in page and "4.00×" in page


def test_sources_stop_at_their_limit_and_keep_each_targets_best(db, tmp_path):
    kernels = [
        tuned(bucket, 1, gain, source=f"gain {gain};".ljust(sources.MAX_CHARACTERS_PER_GROUP // 2))
        for gain, bucket in enumerate((SMALL, WIDE, TALL, LARGE), start=1)
    ]
    add_kernels(db, only_info(ROW_SUM), *kernels)
    add_kernels(db, only_info(ROW_SUM), untimed(SMALL, source="gain 0;"), target=GPU)
    page = report(db, tmp_path / "page.html")
    assert re.findall(r"gain (\d);", page) == ["4", "0", "3"] and "the sources of 2 more binaries" in page


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("(float[9000,64] t, int64[n] i) => (float[n,64] y) { y = Gather(t, i) }", 10 * (8 + 2 * 64 * 4)),
        ("(float[3,64] t, int64[n] i) => (float[n,64] y) { y = Gather(t, i) }", 10 * (8 + 64 * 4) + 3 * 64 * 4),
        (
            "(float[9000,64] t, int64[n] i) => (float y) { a = Gather(t, i) y = ReduceSum<keepdims=0>(a) }",
            10 * (8 + 64 * 4) + 4,
        ),
        (
            "(float16[n,64] x) => (float16[n,2] y) <int64[1] a = {0}, int64[1] b = {2}, int64[1] c = {1}>"
            "{ s = Slice(x, a, b, c) y = Neg(s) }",
            2 * 10 * 2 * 2,
        ),
        ("(float[n,64] x, float[64] b) => (float[n,64] y) { a = Add(x, b) y = Mul(a, x) }", (2 * 10 + 1) * 64 * 4),
        ("(float[n] x) => (float[k] y) { y = Concat<axis=0>(x, x) }", 3 * 10 * 4),
    ],
)
def test_only_bytes_that_can_be_read_count(model, expected):
    assert bytes_moved(only_info(model).record, [10]) == expected


def test_a_type_of_a_later_release_gives_no_bandwidth():
    text = only_info("(float[n] x) => (float[n] y) { y = Neg(x) }").text
    assert bytes_moved(FusionRecord.parse(text.replace("float32", "float6")), [10]) == 0


def test_a_bad_output_is_refused(db, tmp_path):
    fill(db)
    (tmp_path / "link.html").symlink_to(db)
    before = db.read_bytes()
    for output, message in (
        (db, "the kernel database itself"),
        (tmp_path / "link.html", "the kernel database itself"),
        (tmp_path, "it is a folder"),
        (tmp_path / "absent" / "page.html", "there is no folder .*absent"),
    ):
        with pytest.raises(UsageError, match=message):
            report(db, output)
    assert db.read_bytes() == before


def test_a_failure_leaves_the_earlier_page_and_nothing_else(db, tmp_path):
    output = tmp_path / "page.html"
    output.write_text("earlier")
    with pytest.raises(DatabaseError, match="no kernel database"):
        report(db, output)
    fill(db)
    with pytest.raises(UsageError, match=r"Did you mean 'sum\.onnx'"):
        report(db, output, "--model=sun.onnx")
    assert output.read_text() == "earlier" and set(tmp_path.iterdir()) == {db, output}
