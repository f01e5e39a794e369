"""`make cluster-check`: a job on four hosts and a database on a fifth, over a network that is slow and breaks."""

import re
import shutil
import subprocess
import sys
import time

import pytest

from tests.cluster.jobs import Cluster, say
from tests.cluster.network import PROGRAMS, Network
from tests.postgres import PostgresServer, find_programs
from tests.scheduler.test_faults import assert_every_kernel_serves, write_job

DELAY_MS = 20
WORKERS = ("cut", "lost", "spared")  # They are named after what befalls them.
WIDTHS = range(8, 56, 4)
# A node outlasts the first, since Ray gives it up after about a minute. The database's connections do not outlast the
# second, and nor does a client's request.
WORKER_CUT_SECONDS, DATABASE_CUT_SECONDS = 15, 45
KEYS = "SELECT fusion_hash, target, bucket, revision, system, status FROM kernels ORDER BY 1, 2, 3, 4, 5"
_TIME_CONNECTING = """
import socket, sys, time
def seconds():
    start = time.monotonic()
    socket.create_connection((sys.argv[1], int(sys.argv[2]))).close()
    return time.monotonic() - start
print(min(seconds() for _ in range(5)))
"""


@pytest.fixture
def network(folder, cleanup):
    assert all(map(shutil.which, PROGRAMS)), "Install Debian's iproute2, vde-switch and vde-wirefilter."
    return Network(folder, ("head", *WORKERS, "database"), DELAY_MS, cleanup)


@pytest.fixture
def postgres(network, cleanup):
    host = network.hosts["database"]
    server = PostgresServer(find_programs(), host.folder, host.address, host.on_network)
    cleanup.callback(server.stop, crash=True)
    server.start()
    return server


def cut_off_while_compiling(job, host, cut, mend):
    """Cut a host off while it owes the job a build. A compiler that is seen before and after the cut proves that."""

    def try_once():
        if not (before := host.compilers()):
            return False
        cut(host.name)
        if not (is_hit := bool(before & host.compilers())):
            mend(host.name)
        return is_hit

    job.wait_for(f"the host {host.name!r} is cut off in the middle of a build", try_once, every=0.05)


def test_a_job_ends_with_the_same_keys_despite_delay_a_partition_and_a_lost_host(folder, cleanup, network, postgres):
    hosts, head = network.hosts, network.hosts["head"]
    timing = [*head.on_network, sys.executable, "-c", _TIME_CONNECTING, postgres.address, str(postgres.port)]
    round_trip_ms = 1000 * float(subprocess.check_output(timing))
    say(f"a round trip between two hosts takes {round_trip_ms:.0f} ms")
    assert round_trip_ms >= 2 * DELAY_MS

    cluster = Cluster(folder, head.address, cleanup)

    def start(host, **options):
        return cluster.start_node(host.address, host.folder, host.inside, host.disk, **options)

    start(head, num_cpus=0, environment={"PGPASSWORD": postgres.password})  # So every call crosses the network.
    ids = {name: start(hosts[name], num_cpus=1) for name in WORKERS}
    job_file = write_job(folder, WIDTHS, extra="trials = 2")
    calm, stormy = postgres.create_database(), postgres.create_database()
    cluster.submit(job_file, postgres.url(calm)).finish()
    expected = postgres.execute(KEYS, calm)
    assert len(expected) == 3 * len(WIDTHS)

    def sessions():
        return set(postgres.execute(f"SELECT pid FROM pg_stat_activity WHERE client_addr = '{head.address}'"))

    def shown_by_the_database():
        shown = cluster.ask("jobs", "show", job.id, "--db", postgres.url(stormy))
        return shown["status"] == "running" and 0 < shown["done"] < shown["total"] and shown

    def shown_by_the_cluster():
        shown = cluster.ask("jobs", "show", job.id)
        counts = re.match(r"(\d+)/(\d+)", shown["progress"])
        return shown["status"] == "running" and counts and 0 < int(counts[1]) < int(counts[2]) and shown

    job = cluster.submit(job_file, postgres.url(stormy))
    job.wait_for("a kernel is stored", lambda: re.search(r"kernels: [1-9]", job.log))
    sessions_before = sessions()
    cut_off_while_compiling(job, hosts["cut"], network.split_off, network.join)
    network.split_off("database", network.CLIENT)
    time.sleep(WORKER_CUT_SECONDS)
    stored = postgres.execute(KEYS, stormy)
    network.join("cut")
    time.sleep(DATABASE_CUT_SECONDS - WORKER_CUT_SECONDS)
    assert stored == postgres.execute(KEYS, stormy) and 0 < len(stored) < len(expected)
    network.join("database", network.CLIENT)
    say(f"the partition has healed, with {len(stored)} of {len(expected)} kernels stored")

    cut_off_while_compiling(job, hosts["lost"], network.unplug, network.join)
    hosts["lost"].power_off()
    assert len(postgres.execute(KEYS, stormy)) < len(expected)
    job.wait_for("the host 'cut' builds again", hosts["cut"].compilers, every=0.05)
    job.wait_for("the job has a new connection to the database", lambda: sessions() - sessions_before)
    say(job.wait_for("the database shows progress", shown_by_the_database)["done"])
    say(job.wait_for("the job server shows progress", shown_by_the_cluster)["progress"])
    job.finish()

    states = {name: cluster.nodes()[node]["state"] for name, node in ids.items()}
    assert states == {"cut": "ALIVE", "lost": "DEAD", "spared": "ALIVE"}
    assert postgres.execute(KEYS, stormy) == expected
    outcomes = "SELECT DISTINCT outcome FROM trials"
    assert postgres.execute(outcomes, stormy) == [("timed",)], "A candidate was blamed for a fault."
    assert postgres.execute("SELECT * FROM leases", stormy) == []
    record = cluster.ask("jobs", "show", job.id, "--db", postgres.url(stormy))
    assert (record["status"], record["done"], record["host"]) == ("succeeded", len(expected), "head")
    assert_every_kernel_serves(postgres.url(stormy), WIDTHS)
