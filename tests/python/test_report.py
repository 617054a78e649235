"""`moekit report`: its simulations, its page, and the traces that it reads or refuses."""

import itertools
import json
import os
import re
import resource
import subprocess
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from conftest import LAYER
from hf_models import FAMILIES, Model
from installation import ROOT
from traces import SIZE, call, layer, skewed, skewed_calls, text_of

ASSETS = ROOT / "cli/report/assets"
POLICIES = ("moekit", "optimal", "lfu", "lru")


SMALL = skewed(3, 8, 2, 40)


def requests_of(records):
    return [(r["layer"], e) for r in records if "ids" in r for e in sorted(set(r["ids"]) - {-1})]


def most_hits(requests, capacity):
    """Tries every victim at every miss."""
    best = {frozenset(): 0}
    for request in requests:
        after = {}
        for held, hits in best.items():
            full = request not in held and len(held) == capacity
            for kept in [held - {victim} for victim in held] if full else [held]:
                state = kept | {request}
                after[state] = max(after.get(state, 0), hits + (request in held))
        best = after
    return max(best.values())


@pytest.mark.parametrize(("top_k", "tokens"), [(1, 1), (3, 1), (2, 3)])
def test_no_choice_of_victims_beats_the_optimal_policy(report, top_k, tokens):
    records = skewed(2, 5, top_k, 15, tokens=tokens)
    curve = report(records)["curve"]
    best = {room: most_hits(requests_of(records), room) for room in range(1, 11)}
    assert len(curve) > 8
    for point in curve:
        assert point["optimal"]["hits"] == best[point["budget"] // SIZE]
        assert max(point[policy]["hits"] for policy in POLICIES) == point["optimal"]["hits"]


@pytest.mark.parametrize("policy", ["lru", "lfu", "optimal"])
def test_policies_match_plain_versions_on_experts_of_several_sizes(report, policy):
    sizes = [SIZE, 3 * SIZE, 2 * SIZE]
    records = [layer(i, 12, size) for i, size in enumerate(sizes)] + skewed_calls(3, 12, 1, 100)
    requests = requests_of(records)
    repeated = sum(sizes[i] for i, _ in requests) - sum(sizes[i] for i, _ in set(requests))
    nexts = [[*requests, r].index(r, now + 1) for now, r in enumerate(requests)]
    for point in report(records)["curve"]:
        held, counts, hits, reread = {}, Counter(), 0, 0
        for now, request in enumerate(requests):
            hit, size = held.pop(request, None) is not None, sizes[request[0]]
            hits += hit
            reread += size if counts[request] and not hit else 0
            counts[request] += 1
            while size + sum(sizes[i] for i, _ in held) > point["budget"]:
                del held[min(held, key=held.get)]
            held[request] = (
                {"lru": 0, "lfu": counts[request], "optimal": -nexts[now]}[policy],
                now,
            )
        assert point[policy]["hits"] == hits
        assert point[policy]["bytes_per_token"] == pytest.approx(reread / repeated * sum(sizes) / 2)


def test_a_cyclic_sweep_defeats_lru_but_not_moekit(report):
    layers = [layer(i, 8) for i in range(40)]
    calls = [call(i, [1, 4, 6]) for i in range(40)] * 50
    for held in (30, 60, 90):
        point = report(layers + calls, "--memory", held * SIZE)["memory"]
        assert point["lru"]["hits"] == 0
        assert point["optimal"]["hit_rate"] == pytest.approx(held / 120, abs=0.01)
        assert point["moekit"]["hit_rate"] > point["optimal"]["hit_rate"] - 0.03


def save_model_of_many_layers(folder, count):
    model = Model(FAMILIES["qwen2_moe"].but(shared_experts=3))
    tensors = dict(model.tensors)
    for i in range(count):
        model.tensors |= {n.replace(f".{LAYER}.", f".{i}.", 1): t for n, t in tensors.items()}
    model.config["num_hidden_layers"] = count
    return model.save(folder)


@pytest.mark.parametrize("tokens", [1, 4])
def test_the_simulation_agrees_with_the_real_cache(moekit, report, trace, tmp_path, tokens):
    bench = ["bench", save_model_of_many_layers(tmp_path / "model", 12), "--threads", 1, "--json"]
    assert moekit(*bench, "--tokens", 1, "--seconds", 0, "--trace", trace).returncode == 0
    assert report(trace.read_bytes())["calls"] > 0
    layers = [r for r in map(json.loads, trace.read_text().splitlines()) if "experts" in r]
    assert len(layers) == 12
    assert layers[0]["shared_bytes"] > 2 * layers[0]["bytes"]
    calls = skewed_calls(12, layers[0]["experts"], 2, 25, tokens, shared=True)
    whole = report(layers + calls)["expert_bytes"]
    for budget in (whole // 5, whole // 2, whole * 3 // 4):
        simulated = report(layers + calls, "--memory", budget)["memory"]["moekit"]
        real = json.loads(moekit(*bench, "--replay", trace, "--memory", budget).stdout)
        requests = real["hits"] + real["misses"]
        assert simulated["hits"] + simulated["misses"] == requests
        # Which experts the real cache may evict depends on when its reads end.
        assert simulated["hits"] / requests == pytest.approx(real["hit_rate"], abs=0.02)


def test_first_requests_are_left_out_of_the_rates(report):
    calls = [call(0, [0, 1, 1, -1], 2, shared=True), call(0, [-1]), call(0, [1, 2], shared=True)]
    found = report([layer(7, 4, shared=2 * SIZE), layer(9, 2), *calls], "--memory", "unlimited")
    wanted = {"tokens": 4, "calls": 3, "requests": 6, "experts": 7, "used_experts": 4}
    assert {key: found[key] for key in wanted} == wanted
    assert (found["used_bytes"], found["expert_bytes"]) == (5 * SIZE, 8 * SIZE)
    assert [(r["index"], r["picks"]) for r in found["layers"]] == [(7, [1, 3, 1, 0]), (9, [0, 0])]
    assert found["layers"][0]["top_quarter_share"] == 0.6
    outcome = {"hit_rate": 1, "hits": 2, "misses": 4, "bytes_per_token": 0}
    assert [found["memory"][policy] for policy in POLICIES] == [outcome] * 4
    assert found["memory"]["disks"][0]["tokens_per_s"] is None


def test_a_trace_with_no_repeats_has_only_its_load(moekit, report, trace):
    found = report([layer(0, 4), call(0, [0, 3])], "--memory", "1G")
    assert (found["curve"], found["targets"], found["memory"]) == ([], [], None)
    assert "No expert is requested twice" in moekit("report", trace).stdout
    assert Page(trace.with_suffix(".html")).shades("by-id") == [[5, 0, 0, 5]]


def test_each_printed_budget_is_just_enough(moekit, report, trace):
    records = skewed(8, 32, 4, 100)
    targets = report(records)["targets"]
    printed = re.findall(r"^(\d+)% hits +([\d.]+ \w+)", moekit("report", trace).stdout, re.M)
    assert [int(percent) for percent, _ in printed] == [50, 90, 95, 99]
    for target, (_, memory) in zip(targets, printed, strict=True):
        enough = report(records, "--memory", memory)["memory"]["moekit"]
        less = report(records, "--memory", int(target["budget"] * 0.95))["memory"]["moekit"]
        assert less["hit_rate"] < target["target"] <= enough["hit_rate"]
        for disk in target["disks"]:
            read = disk["tokens_per_s"] * target["moekit"]["bytes_per_token"]
            assert read == pytest.approx(disk["gb_per_s"] * 1e9)


def test_a_sample_of_experts_estimates_the_whole(report):
    # Layers that are never called make the trace look costly without making it so.
    idle = [layer(8, 65536)]
    records = [*(layer(i, 128) for i in range(8)), *idle, *skewed_calls(8, 128, 8, 200)]
    sampled, exact = report(records), report(records, "--exact")
    assert sampled["sampled_one_in"] > exact["sampled_one_in"] == 1
    for estimate, truth in zip(sampled["curve"][3:], exact["curve"][3:], strict=True):
        for policy in ("moekit", "optimal", "lfu"):
            assert estimate[policy]["hit_rate"] == pytest.approx(
                truth[policy]["hit_rate"], abs=0.02
            )


def test_threads_change_nothing(report):
    assert report(SMALL, "--threads", 3) == report(SMALL)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(path.read_text(encoding="utf-8"))
        assert not self.open

    def handle_starttag(self, tag, attributes):
        within = [element.get("class") for element in self.open]
        self.elements.append({"tag": tag, "text": "", "within": within, **dict(attributes)})
        if tag not in ("meta", "link", "input"):
            self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self.open.pop()["tag"] == tag

    def handle_data(self, data):
        if self.open:
            self.open[-1]["text"] += data

    def all(self, tag):
        return [element for element in self.elements if element["tag"] == tag]

    def shades(self, view):
        """The heat map's rows, from following its strokes."""
        cells = {}
        for path in (path for path in self.all("path") if view in path["within"]):
            x = y = 0
            for right, down, length in re.findall(r"m(-?\d+) (\d+)h(\d+)", path["d"]):
                x, y = x + int(right) + int(length), y + int(down)
                cells |= {(y, at): int(path["class"][-1]) for at in range(x - int(length), x)}
        rows = itertools.groupby(sorted(cells), key=lambda cell: cell[0])
        return [[cells[cell] for cell in row] for _, row in rows]


def test_the_page_draws_the_figures_and_needs_no_other_file(report, trace):
    found = report(SMALL, "--memory", "40K")
    assert found["page"] == str(trace.with_suffix(".html"))
    page = Page(trace.with_suffix(".html"))
    assert {e[key] for e in page.elements for key in ("src", "href") if key in e} == {"data:,"}
    assert not re.search(r"url\(|@import", page.all("style")[0]["text"])
    lines = {line["class"].split()[1]: line["points"] for line in page.all("polyline")}
    for policy in POLICIES:
        drawn = [tuple(map(float, point.split(","))) for point in lines[policy].split()]
        wanted = [
            (p["budget"] / found["used_bytes"], 1 - p[policy]["hit_rate"]) for p in found["curve"]
        ]
        assert np.allclose(drawn, 100 * np.array(wanted), atol=0.01)
    cells = [cell["text"] for cell in page.all("td") if "asked" in cell["within"]]
    assert cells[0] == f"{found['memory']['moekit']['hit_rate']:.1%}"
    rows = [[r["index"], r["tokens"], *r["picks"]] for r in found["layers"]]
    assert json.loads(page.all("script")[0]["text"]) == rows


@pytest.mark.parametrize("experts", [8, 200, 65536])
def test_the_page_is_its_files_with_every_part_filled_in(report, trace, experts):
    report([layer(0, experts), layer(1, 2), call(0, [0, 1]), call(0, [0, 1])])
    page = trace.with_suffix(".html").read_text()
    assert (ASSETS / "style.css").read_text() in page
    assert ((ASSETS / "heat_map.js").read_text() in page) == (experts < 65536)
    assert "{{" not in page
    checked = re.findall(r"id='([\w-]+)' checked", page)
    assert checked == {8: ["by-id"], 200: ["by-load"], 65536: []}[experts]


def test_the_heat_map_doubles_with_each_shade(report, trace):
    picks = [0, 1, 4, 8, 16, 32, 64, 128, 3, *[0] * 7]  # 16 on average
    calls = [call(0, [e] * count, count) for e, count in enumerate(picks) if count]
    report([layer(0, 16), layer(1, 2), *calls, call(1, [0, 1])])
    page = Page(trace.with_suffix(".html"))
    row = [0, 1, 2, 3, 4, 5, 6, 7, 1, *[0] * 7]
    assert page.shades("by-id") == [row, [4, 4]]
    assert page.shades("by-load") == [sorted(row, reverse=True), [4, 4]]


@pytest.mark.parametrize(("layers", "experts"), [(94, 512), (4, 65536)])
def test_the_page_of_a_large_model_is_small(report, trace, layers, experts):
    rng = np.random.default_rng(0)
    calls = [call(i, rng.integers(experts, size=1000).tolist(), 100) for i in range(layers)]
    report([layer(i, experts) for i in range(layers)] + calls)
    assert trace.with_suffix(".html").stat().st_size < 500_000
    assert np.shape(Page(trace.with_suffix(".html")).shades("by-load")) == (layers, experts)


def test_the_name_of_the_trace_stays_text(moekit, trace):
    path = trace.with_name(os.fsdecode(b"<img src=x>&lt;'\"%s\x1b[31m\n\xff\xc3\xa9"))
    path.write_text(text_of(SMALL))
    shown = "<img src=x>&lt;'\"%s?[31m??é"
    assert moekit("report", path).stdout.startswith(f"{trace.parent}/{shown}: 40 tokens")
    assert json.loads(moekit("report", path, "--json").stdout)["trace"].endswith(shown)
    page = Page(path.with_name(path.name + ".html"))
    assert page.all("h1")[0]["text"] == shown
    assert page.all("title")[0]["text"].startswith(shown)
    assert not page.all("img")


def test_the_page_never_replaces_the_trace(moekit, trace):
    trace.write_text(text_of(SMALL))
    trace.with_suffix(".html").symlink_to(trace)
    for options in ([], ["--output", trace], ["--output", f"{trace.parent}/./{trace.name}"]):
        done = moekit("report", trace, *options)
        assert done.returncode == 1
        assert "is the trace itself" in done.stderr
    assert trace.read_text() == text_of(SMALL)


def test_the_page_can_go_to_standard_output(moekit, report, trace):
    report(SMALL)
    done = moekit("report", trace, "--output", "/dev/stdout")
    assert done.stdout == trace.with_suffix(".html").read_text()
    assert "would both go" in moekit("report", trace, "--output", "/dev/stdout", "--json").stderr


def test_a_failed_write_keeps_the_old_page(moekit, trace):
    trace.write_text(text_of(SMALL))
    page = trace.with_suffix(".html")
    page.write_text("old")
    done = subprocess.run(
        [*moekit.program, "report", trace],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert f"cannot write {page}" in done.stderr
    assert (page.read_text(), set(trace.parent.iterdir())) == ("old", {trace, page})


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\ufeff\r\n" + text.replace("\n", " \t\n\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace('"shared": false, ', ""),
        lambda text: text.replace("}", ', "note": "caf\u00e9"}'),
        lambda text: text.replace('"ids":', '"ids":' + " " * 5000),
    ],
    ids=["crlf", "bom", "blank-lines", "no-final-newline", "no-shared", "other-keys", "long-lines"],
)
def test_traces_as_people_save_them(report, save):
    assert report(save(text_of(SMALL)).encode()) == report(SMALL)


ONE_LAYER = text_of([layer(0, 4)])
REFUSALS = {
    "it is empty": "",
    "has no calls": ONE_LAYER,
    "no call in the trace uses an expert": text_of([layer(0, 4), call(0, [-1])]),
    "line 1: this is no moekit-trace file": "GGUF\3\0\0\0" + "\0" * 9000,
    "but moekit-profile": '{"format": "moekit-profile", "version": 1}\n',
    "version 2 needs a newer moekit": '{"format": "moekit-trace", "version": 2}\n',
    "line 3: it is truncated": ONE_LAYER + '{"layer": 0, "tok',
    "line 3: invalid JSON": ONE_LAYER + "layer,tokens\n",
    "line 3: ": ONE_LAYER + "\0" * 100,
    "line 3: no JSON object": ONE_LAYER + "null\n",
    "line 3: more text follows": ONE_LAYER + "{}{}\n",
    "line 3: a second trace begins": ONE_LAYER * 2,
    "line 2: a call comes before any layer": text_of([call(0, [0])]),
    "'layer' wants a whole number from 0 to 0, not 1": text_of([layer(0, 4), call(1, [0])]),
    "'ids' wants a whole number from -1 to 3, not 4": text_of([layer(0, 4), call(0, [4])]),
    "not 1.5": text_of([layer(0, 4), call(0, [1.5])]),
    "as many for each of 2 tokens": text_of([layer(0, 4), call(0, [0, 1, 2], 2)]),
    "has no shared expert": text_of([layer(0, 4), call(0, [0], shared=True)]),
    "'bytes' wants a whole number from 1": text_of([layer(0, 4, 0)]),
    "'experts' wants a whole number from 1 to 65536": text_of([layer(0, 65537)]),
    "'tokens' wants a whole number from 1 to 1048576": text_of([layer(0, 4), call(0, [], 1 << 21)]),
    "1024 at most": text_of([layer(0, 4), call(0, [0] * 1025)]),
    "past the limit of 4096 layers": text_of([layer(0, 1)] * 4097),
    "past the limit of 1048576": text_of([layer(0, 65536)] * 17 + [call(0, [0])]),
}


def assert_refused(done, trace, phrase):
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"moekit: {trace}: ")
    assert phrase in done.stderr
    assert set(trace.parent.iterdir()) <= {trace}


@pytest.mark.parametrize("phrase", REFUSALS)
def test_refusals(moekit, trace, phrase):
    trace.write_text(REFUSALS[phrase])
    assert_refused(moekit("report", trace), trace, phrase)


def test_a_missing_or_vast_trace_and_a_tiny_budget_are_refused(moekit, trace):
    assert_refused(moekit("report", trace), trace, "No such file")
    trace.write_text(text_of(SMALL))
    assert_refused(moekit("report", trace, "--memory", 8), trace, "an expert takes 4 KiB")
    os.truncate(trace, (1 << 30) + 1)
    assert_refused(moekit("report", trace), trace, "past the limit of 1073741824")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "TRACE is missing"),
        (["a", "b"], "one TRACE is enough"),
        (["a", "--memory", "lots"], "--memory: 'lots' is no size"),
        (["a", "--layer", "1"], "report takes no --layer"),
    ],
)
def test_wrong_usage(moekit, arguments, phrase):
    done = moekit("report", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert phrase in done.stderr


def test_help(moekit):
    assert "\n  report " in moekit("--help").stdout
    assert "--output PAGE.html" in moekit("report", "--help").stdout
