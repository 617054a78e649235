"""`moekit report --device-cache`: the tiers, and the speed that it predicts."""

from collections import Counter, OrderedDict

import pytest
from traces import SIZE, call, layer, skewed, text_of

MB = 10**6


def drifting(layers, experts, top_k, topics, sweeps):
    """Each topic likes other experts, so little is always hot and much repeats soon."""
    declared = [layer(i, experts) for i in range(layers)]
    parts = [skewed(layers, experts, top_k, sweeps, seed=i)[layers:] for i in range(topics)]
    return declared + [record for part in parts for record in part]


def test_the_cache_beats_lru_and_a_fixed_placement(report):
    records = drifting(4, 32, 4, topics=4, sweeps=200)
    tiers = report(records, "--device-cache", 32 * SIZE)["tiers"]

    calls = records[4:]
    half = len(calls) // 2
    picks = [
        Counter(e for c in calls[:half] if c["layer"] == i for e in c["ids"]) for i in range(4)
    ]
    fixed = [sorted(range(32), key=lambda e, p=p: -p[e])[:8] for p in picks]
    recent, hits = OrderedDict(), Counter()
    for number, c in enumerate(calls):
        requests = [(c["layer"], e) for e in c["ids"]]
        if number >= half:
            hits["lru"] += sum(request in recent for request in requests)
            hits["fixed"] += sum(e in fixed[c["layer"]] for e in c["ids"])
        for request in requests:
            recent[request] = recent.pop(request, None)
        while len(recent) > 32:
            recent.popitem(last=False)

    rates = tiers["hit_rates"]
    assert (tiers["slots"], tiers["tokens"]) == (32, 400)
    assert [rates[key] for key in hits] == pytest.approx([n / (4 * half) for n in hits.values()])
    assert rates["moekit"] > max(rates["lru"], rates["fixed"]) + 0.05
    assert tiers["requests"] == pytest.approx(
        {"device": rates["moekit"], "ram": 1 - rates["moekit"], "disk": 0}, abs=1e-6
    )


def test_the_prediction_follows_from_the_speeds(report):
    """The device comes to hold one of the two experts, which every token uses."""
    records = [layer(0, 2, size=100 * MB), *[call(0, [0, 1])] * 40]
    speeds = ["--device-speed", 1000, "--ram-speed", 10, "--bus-speed", 5]
    tiers = report(records, "--device-cache", 100 * MB, *speeds)["tiers"]
    assert (tiers["hit_rates"]["moekit"], tiers["uploads_per_token"]) == (0.5, 0)
    assert tiers["cpu_alone"]["decoding"] == pytest.approx(1 / 0.020)
    assert tiers["with_device"]["decoding"] == pytest.approx(1 / (0.010 + 50e-6))
    assert tiers["cpu_alone"]["prompt"] == pytest.approx(4096 / (0.020 * (8 + 4096) / 9))
    assert tiers["with_device"]["prompt"] == pytest.approx(4096 / 0.020)  # the bus, for the other


def test_what_ram_cannot_hold_comes_from_the_disk(report):
    records = drifting(4, 32, 4, topics=2, sweeps=100)
    options = ["--device-cache", 32 * SIZE, "--memory", 32 * SIZE, "--disk-speed"]
    fast, slow = (report(records, *options, speed)["tiers"] for speed in (1, 0.01))
    assert sum(fast["requests"].values()) == pytest.approx(1)
    assert min(fast["requests"].values()) > 0.1
    read = 16 * fast["requests"]["disk"] * SIZE / 2
    lost = 1 / slow["with_device"]["decoding"] - 1 / fast["with_device"]["decoding"]
    assert lost == pytest.approx(read * (1e-7 - 1e-9), rel=1e-3)
    assert slow["with_device"]["decoding"] > slow["cpu_alone"]["decoding"]


def test_the_summary_and_the_page_show_the_tiers(moekit, trace):
    trace.write_text(text_of(skewed(3, 8, 2, 40)))
    assert "With a device" not in moekit("report", trace, "--output", "/dev/stdout").stdout
    done = moekit("report", trace, "--device-cache", 6 * SIZE)
    for text in (done.stdout, trace.with_suffix(".html").read_text()):
        assert "holds 6 experts" in text
        assert "prediction" in text


@pytest.mark.parametrize(
    ("options", "status", "phrase"),
    [
        (["--bus-speed", 12], 2, "needs --device-cache"),
        (["--device-cache", "auto"], 2, "no automatic size"),
        (["--device-cache", "1G", "--ram-speed", 0], 2, "--ram-speed"),
        (["--device-cache", "1G"], 1, "needs decoding"),
        (["--device-cach", "1G"], 2, "unknown option"),
    ],
)
def test_refusals(moekit, trace, options, status, phrase):
    trace.write_text(text_of(skewed(2, 8, 2, 4, tokens=17)))
    done = moekit("report", trace, *options)
    assert (done.returncode, phrase in done.stderr) == (status, True), done.stderr
    assert not trace.with_suffix(".html").exists()
