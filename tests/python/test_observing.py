import json
from pathlib import Path

import pytest
import tensorwire
from support import LARGE, connected, cross, join, wait_until

HOSTILE = 'a"\\\n} 1\ntensorwire_pipes 99'


def samples(context):
    lines = [line.rsplit(" ", 1) for line in context.metrics().splitlines() if line[0] != "#"]
    return {name.removeprefix("tensorwire_"): float(value) for name, value in lines}


def test_metrics_count_what_happened_and_do_not_grow_with_the_peers():
    with (
        tensorwire.Context(channels="inline,stream") as own,
        tensorwire.Context(name=HOSTILE) as peer,
    ):
        before = samples(own)
        pairs = [join(own, peer) for _ in range(5)]
        for pair in pairs:
            cross(pair, b"small")
            cross(pair, bytes(LARGE))
        with pytest.raises(tensorwire.TimedOutError):
            pairs[0][0].send(bytes(LARGE), timeout=0.01)
        waiting = pairs[1][0].isend(bytes(LARGE))
        region = own.allocate(4096)
        pairs.pop()[0].close()
        del pair
        after = samples(own)
        assert after.keys() == before.keys()
        expected = {
            'bytes_total{channel="stream",direction="sent"}': 5 * LARGE,
            'bytes_total{channel="inline",direction="sent"}': 25,
            'calls_total{call="write",outcome="ok"}': 10,
            'calls_total{call="write",outcome="timed_out"}': 1,
            'call_seconds_count{call="write"}': 10,
            "pipes": 4,
            "queued_bytes": LARGE,
            "region_bytes": region.nbytes,
        }
        assert {name: after[name] for name in expected} == expected
        assert after['call_seconds_bucket{call="write",le="1e-05"}'] <= 5
        assert after['process_pooled_bytes{device="cpu"}'] >= LARGE
        waiting.cancel()


def test_the_collector_suits_prometheus_client():
    client = pytest.importorskip("prometheus_client")
    with connected() as pair:
        cross(pair, b"x")
        registry = client.CollectorRegistry()
        registry.register(tensorwire.prometheus.Collector(pair[0]._context))
        labels = {"call": "write", "outcome": "ok"}
        assert registry.get_sample_value("tensorwire_calls_total", labels) == 1
        assert b"# TYPE tensorwire_call_seconds histogram" in client.generate_latest(registry)


def test_workers_start_on_demand_and_end_with_their_context():
    def workers():
        names = []
        for task in Path("/proc/self/task").iterdir():
            try:
                names.append((task / "comm").read_text())
            except OSError:
                continue
        return names.count("tensorwire-io\n")

    wait_until(lambda: workers() == 0)
    with tensorwire.Context(transports="tcp", channels="inline,lanes", workers=2) as context:
        listener = context.listen("127.0.0.1:0")
        pair = context.connect(listener.address), listener.accept()
        cross(pair, b"small")
        assert workers() == 0
        cross(pair, bytes(LARGE))
        assert 1 <= workers() <= 2
    del pair, listener, context
    wait_until(lambda: workers() == 0)


def test_a_trace_has_each_state_and_joins_writes_to_reads(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWIRE_TRACE", str(file := tmp_path / "trace.json"))
    with tensorwire.Context(name=HOSTILE) as near, tensorwire.Context(name="far") as far:
        pair = join(near, far)
        cross(pair, b"small")
        cross(pair, bytes(LARGE))
        cross(pair[::-1], b"reply")
    events = json.loads(file.read_text().rstrip(",\n") + "]")
    begun, ended = ([one["name"] for one in events if one["ph"] == phase] for phase in "be")
    assert sorted(begun) == sorted(ended)
    assert {"write", "sending", "awaiting_peer", "read", "moving"} <= set(begun)
    sent, received = (
        {one["bind_id"]: one for one in events if one.get(side)} for side in ("flow_out", "flow_in")
    )
    assert len(sent) == 3
    for arrow, start in sent.items():
        end = received[arrow]
        assert (start["pid"] != end["pid"], start["args"]) == (True, end["args"])
    assert sum(one["name"] == "process_name" for one in events) == 2
    monkeypatch.setenv("TENSORWIRE_TRACE", "/dev/zero")
    with pytest.raises(ValueError, match="not a regular file"):
        tensorwire.Context()
    monkeypatch.setenv("TENSORWIRE_TRACE", str(tmp_path / "no" / "folder"))
    with pytest.raises(ValueError, match="TENSORWIRE_TRACE: cannot write"):
        tensorwire.Context()
