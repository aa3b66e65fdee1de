"""What a listener advertises, and how a client reaches it."""

import re
import sys
import time

import pytest
from namespaces import wait_until
from programs import (
    ADDRESS,
    LARGE,
    PORT,
    Probe,
    check,
    connect,
    exchange,
    rows_of,
    serve,
    start_perf,
    transfer,
)


@pytest.mark.parametrize("own_addresses", [["127.0.1.1"], []], ids=["loopback", "nothing"])
@pytest.mark.parametrize("listen_on", ["0.0.0.0", "node1"])
def test_loopback_is_not_advertised_whatever_the_host_name_resolves_to(
    pair, listen_on, own_addresses
):
    pair[0].set_names({"node1": own_addresses})
    server, client = map(Probe, pair)
    assert server.listen(f"{listen_on}:{PORT}") == [ADDRESS]
    connect(client, server)
    exchange(client, server)


def test_a_host_with_no_link_advertises_loopback(network):
    host = network.host("alone")
    server, client = Probe(host), Probe(host)
    [address] = server.listen("0.0.0.0:0")
    assert re.fullmatch(r"127\.0\.0\.1:[1-9]\d*", address)
    connect(client, server, address)


def test_localhost_stays_out_of_reach_of_other_hosts(pair):
    server, client = map(Probe, pair)
    assert server.listen(f"localhost:{PORT}") == [f"127.0.0.1:{PORT}"]
    assert client.attempt("connect", ADDRESS, 0)[0] == "unreachable"


@pytest.fixture
def three_links(network):
    """A server with three interfaces: to a neighbour, one that is down, and its default route."""
    server, neighbour, gateway = map(network.host, ["server", "neighbour", "gateway"])
    network.link(server, neighbour, "192.0.2.1/24", "192.0.2.2/24")
    network.link(server, neighbour, "198.51.100.1/24", "")
    network.link(server, gateway, "203.0.113.1/24", "203.0.113.2/24")
    server.ip("link set eth1 down", "route add default via 203.0.113.2")
    return server, neighbour, gateway


def test_a_wildcard_advertises_the_default_routes_interface_first(three_links):
    server, neighbour, gateway = map(Probe, three_links)
    addresses = server.listen()
    assert addresses == [f"203.0.113.1:{PORT}", ADDRESS]
    connect(gateway, server, addresses[0])
    exchange(gateway, server)
    # It has no route to the first, and its lanes must follow it to the second.
    connect(neighbour, server, ",".join(addresses))
    exchange(neighbour, server)
    assert neighbour.carried() == {"lanes": (LARGE, LARGE)}


def test_serve_prints_every_address_of_a_wildcard(three_links):
    process, first = serve(three_links[0])
    assert first == f"203.0.113.1:{PORT}"
    assert process.stop().stdout == f"also on {ADDRESS}\n"


@pytest.mark.parametrize("listen_on", ["[::]", "node1"])
def test_hosts_with_ipv6_alone(network, listen_on):
    network.require("ipv6")
    hosts = network.host("node1"), network.host("node2")
    network.link(*hosts, "2001:db8::1/64", "2001:db8::2/64")
    hosts[1].set_names({"node1": ["2001:db8::1"]})
    server, client = map(Probe, hosts)
    # The link-local address is left out: it means nothing without the other host's interface.
    assert server.listen(f"{listen_on}:{PORT}") == [f"[2001:db8::1]:{PORT}"]
    for address in (f"[2001:db8::1]:{PORT}", f"node1:{PORT}"):
        assert connect(client, server, address)[1].startswith("[2001:db8::2]:")
        exchange(client, server)
        assert client.carried() == {"lanes": (LARGE, LARGE)}


def test_the_ipv6_wildcard_advertises_and_takes_both_families(network):
    network.require("ipv6")
    hosts = network.host("node1"), network.host("node2")
    network.link(*hosts, "192.0.2.1/24 2001:db8::1/64", "192.0.2.2/24 2001:db8::2/64")
    server, client = map(Probe, hosts)
    addresses = server.listen(f"[::]:{PORT}")
    assert set(addresses) == {ADDRESS, f"[2001:db8::1]:{PORT}"}
    for address in addresses:
        connect(client, server, address)
        exchange(server, client)
        assert server.carried() == {"lanes": (LARGE, LARGE)}


def test_a_star_is_every_address(pair):
    server, client, neighbour = Probe(pair[0]), Probe(pair[1]), Probe(pair[0])
    assert server.listen(f"*:{PORT}") == [ADDRESS]
    connect(client, server)
    connect(neighbour, server, f"127.0.0.1:{PORT}")


def test_an_address_that_every_host_has_does_not_lead_to_the_wrong_listener(pair):
    bridge = "198.51.100.1"
    for host in pair:
        host.ip(f"address add {bridge}/32 dev lo")
    server, client, other_rank = Probe(pair[0]), Probe(pair[1]), Probe(pair[1])
    server.listen()
    other_rank.listen()
    client.do("connect", f"{bridge}:{PORT},{ADDRESS}", 0)
    server.do("accept")
    exchange(client, server)


def test_running_out_of_ports_is_blamed_on_this_host(pair):
    pair[1].sysctl("ipv4.ip_local_port_range", "40000 40000")
    server, hoarder, client = Probe(pair[0]), Probe(pair[1]), Probe(pair[1])
    server.listen()
    hoarder.listen("0.0.0.0:0")
    for command in (("listen", "0.0.0.0:0"), ("connect", ADDRESS, 0), ("connect", ADDRESS, 0.1)):
        code, text = client.attempt(*command)
        assert (code, "this host has no free port" in text) == ("resource_exhausted", True), text


@pytest.fixture
def many_addresses(pair):
    """Gives the addresses of the name `service`, in the order in which the client finds them."""
    addresses = ["192.0.2.11", "192.0.2.12", "192.0.2.13"]
    pair[0].ip(*(f"address add {address}/24 dev eth0" for address in addresses))
    pair[1].set_names({"service": addresses})
    found = pair[1].run("getent", "ahosts", "service").splitlines()
    ordered = [line.split()[0] for line in found if "STREAM" in line]
    if len(ordered) == 1:
        pytest.skip("this C library gives one address for a name: /etc/host.conf lacks 'multi on'")
    return ordered


def test_another_server_at_one_address_of_a_name_does_not_rule_out_the_rest(pair, many_addresses):
    foreign, _refusing, late = many_addresses
    program = f"""
import socket
listener = socket.create_server(("{foreign}", {PORT}))
while True:
    print(flush=True)
    (connection := listener.accept()[0]).send(b"HTTP/1.1 400 Bad Request")
"""
    web_server = pair[0].start(sys.executable, "-c", program)
    web_server.read_line()
    server, client = map(Probe, pair)
    client.begin("connect", f"service:{PORT}", 20)
    for _ in range(2):
        web_server.read_line()
    server.listen(f"{late}:{PORT}")
    server.do("accept")
    client.result()


def test_a_name_is_tried_past_a_silent_address_and_a_refusing_one(network, pair, many_addresses):
    network.require("filter")
    silent, _refusing, alive = many_addresses
    pair[0].filter(incoming=f"ip daddr {silent} drop")
    server, client = map(Probe, pair)
    server.listen(f"{alive}:{PORT}")
    connect(client, server, f"service:{PORT}")
    exchange(client, server)
    assert client.carried() == {"lanes": (LARGE, LARGE)}


@pytest.mark.parametrize("deadline", [0, 0.3])
def test_a_failure_lists_every_address_of_the_name(pair, many_addresses, deadline):
    code, message = Probe(pair[1]).attempt("connect", f"service:{PORT}", deadline)
    assert code == ("timed_out" if deadline else "unreachable")
    for address in many_addresses:
        assert re.search(f"{address}:{PORT}[^;]*refused", message)


def test_a_failure_lists_every_address_given_with_its_own_cause(pair):
    addresses = f"{ADDRESS},203.0.113.1:{PORT},nowhere:{PORT}"
    code, message = Probe(pair[1]).attempt("connect", addresses, 0)
    assert code == "unreachable"
    assert re.search(f"{ADDRESS}[^;,]*refused", message)
    assert re.search(f"203.0.113.1:{PORT}[^;,]*unreachable", message)
    assert re.search("; [^;]*nowhere", message)


def refusals(host):
    """How many of its attempts to connect have failed."""
    lines = host.run("cat", "/proc/net/snmp").splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(values[names.index("AttemptFails")])


def test_a_client_may_start_before_the_server_and_its_name(pair):
    client = Probe(pair[1])
    client.do("listen", "127.0.0.1:0")  # It is running, so its first lookup finds nothing.
    client.begin("connect", f"node1:{PORT}", 25)
    server = Probe(pair[0])
    server.do("listen", "127.0.0.1:0")
    pair[1].set_names({"node1": ["192.0.2.1"]})
    wait_until(lambda: refusals(pair[1]) >= 2, "the client to try again")
    server.listen()
    server.do("accept")
    client.result()
    exchange(client, server)


def test_perf_may_start_before_serve(pair):
    perf = start_perf(pair[1], ADDRESS, "--size", 8, "--wait", 25)
    wait_until(lambda: refusals(pair[1]) >= 2, "perf to try again")
    serve(pair[0])
    assert [row["verified"] for row in rows_of(perf)] == [True, True]


def test_a_client_backs_off_and_gives_up_at_its_deadline(pair):
    start = time.monotonic()
    code, message = Probe(pair[1]).attempt("connect", ADDRESS, 0.5)
    assert time.monotonic() - start >= 0.5
    assert code == "timed_out"
    assert ADDRESS in message
    assert refusals(pair[1]) < 20


@pytest.fixture
def through_nat(network):
    """A server and a client on private networks that have the same addresses, each behind NAT.

    The server's router forwards port 9000 to it. No other connection can be made, either way.
    """
    network.require("filter", "nat")
    server, client = network.host("server"), network.host("client")
    routers = network.host("server-router"), network.host("client-router")
    network.link(*routers, "203.0.113.1/24", "203.0.113.2/24")
    forwarded = f"iifname eth0 tcp dport 9000 dnat to {ADDRESS}"
    for host, router, arrival, admitted in (
        (server, routers[0], forwarded, "ct status dnat"),
        (client, routers[1], "", "iifname eth1"),
    ):
        network.link(host, router, "192.0.2.1/24", "192.0.2.254/24")
        host.ip("route add default via 192.0.2.254")
        router.sysctl("ipv4.ip_forward", 1)
        router.nft(f"""
            table ip router {{
              chain arrive {{ type nat hook prerouting priority -100; {arrival}
              }}
              chain leave {{ type nat hook postrouting priority 100; oifname eth0 masquerade random
              }}
              chain pass {{ type filter hook forward priority 0; policy drop;
                ct state established,related accept
                {admitted} accept
              }}
            }}""")
    return server, client


@pytest.mark.parametrize("first_sender", ["client", "server"])
def test_one_forwarded_port_carries_lanes_both_ways(through_nat, first_sender):
    server, client = map(Probe, through_nat)
    server.listen()
    assert connect(client, server, "203.0.113.1:9000")[1].startswith("203.0.113.2:")
    first, second = (client, server) if first_sender == "client" else (server, client)
    transfer(first, second)
    wait_until(lambda: len(through_nat[1].dialled_ports(9000)) == 1 + 4, "four lanes")
    transfer(second, first)
    exchange(first, second, size=8)
    for probe in (server, client):
        assert probe.carried() == {"inline": (8, 8), "lanes": (LARGE, LARGE)}
    client.do("close")
    assert server.attempt("receive", 0, 0)[0] == "closed"


def test_check_passes_through_one_forwarded_port(through_nat):
    serve(through_nat[0])
    assert check(through_nat[1], "203.0.113.1:9000") == {"tcp", "inline", "stream", "lanes"}
