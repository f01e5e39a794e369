"""Hosts on a slow network that can be split. Each has its own address, name, processes and disk. Needs root."""

import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

SUBNET = "10.77.0"
PROGRAMS = ("ip", "unshare", "nsenter", "setpriv", "vde_switch", "wirefilter")
_CLIENT = 100  # The last byte of this process's own address.


def require_no_way_out():
    """Refuse to go on outside the namespaces that `make cluster-check` and `make autoscaler-check` make."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this through make, which seals its network."


def _run(command, prefix=()):
    subprocess.run([*prefix, *command.split()], check=True)


def _mac(number):
    return f"02:00:00:00:00:{number:02x}"


class Host:
    """A machine, whose `disk` has the same path on every host. From outside, that is `folder`."""

    def __init__(self, name, number, folder, disk):
        self.name, self.address, self.folder, self.disk = name, f"{SUBNET}.{number}", folder, disk
        folder.mkdir()
        boot = f"mount --bind {folder} {disk} && hostname {name} && ip link set lo up && echo && cat"
        isolation = "--net --uts --pid --fork --kill-child --mount-proc"
        self._holder = subprocess.Popen(
            ["unshare", *isolation.split(), "sh", "-c", boot], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), f"{name} did not start."
        (self.pid,) = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text().split()
        # Each is the start of a command that runs on the host. Only with the first do its signals reach it from here.
        self.on_network = ["nsenter", "--target", self.pid, "--net"]
        self.inside = [*self.on_network, "--uts", "--pid", "--mount", f"--wdns={disk}"]

    def compilers(self):
        """The ids of the C compilers that run on it now."""
        found = set()
        for path in Path(f"/proc/{self.pid}/root/proc").glob("[0-9]*/comm"):
            with suppress(OSError):
                if path.read_text() == "cc1\n":
                    found.add(path.parent.name)
        return found

    def power_off(self):
        with self._holder:
            self._holder.kill()


class Network:
    """A switch with hosts on it. This process is on it too, as `CLIENT`."""

    CLIENT = "client"

    def __init__(self, folder, names, delay_ms, cleanup):
        """A packet takes at least `delay_ms` from one host to another, and its answer as long again."""
        require_no_way_out()
        self._folder, self._cleanup = folder, cleanup
        for bridge in ("switch", "island"):
            _run(f"ip link add {bridge} up type bridge")
            cleanup.callback(_run, f"ip link delete {bridge}")
        _run(f"ip link add eth0 type veth peer name {self.CLIENT}")
        cleanup.callback(_run, "ip link delete eth0")
        (disk := folder / "disk").mkdir()
        self.hosts, numbers = {}, {name: number for number, name in enumerate(names, start=1)}
        # Ray and Python look up names, and there is no server to ask.
        known = "".join(f"{SUBNET}.{number} {name}\n" for name, number in numbers.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{SUBNET}.{_CLIENT} {socket.gethostname()}\n{known}")
        _run(f"mount --bind {folder / 'hosts'} /etc/hosts")
        cleanup.callback(_run, "umount /etc/hosts")
        for name, number in numbers.items():
            self.hosts[name] = host = Host(name, number, folder / name, disk)
            cleanup.callback(host.power_off)
            self._lay_cable(host, delay_ms / 2)
        ends = {_CLIENT: ()} | {number: self.hosts[name].on_network for name, number in numbers.items()}
        for number, prefix in ends.items():
            _run(f"ip link set eth0 address {_mac(number)} up", prefix)
            _run(f"ip address add {SUBNET}.{number}/24 dev eth0", prefix)
            for other in ends.keys() - {number}:  # Or a failed ARP request would tell a sender that a host is gone.
                _run(f"ip neighbour add {SUBNET}.{other} lladdr {_mac(other)} dev eth0", prefix)
        self.join(self.CLIENT, *names)

    def split_off(self, *names):
        """From now on these reach only each other. Packets to and from the rest vanish."""
        for name in names:
            _run(f"ip link set {name} master island")

    def join(self, *names):
        for name in names:
            _run(f"ip link set {name} master switch up")

    def unplug(self, name):
        _run(f"ip link set {name} nomaster")

    def _lay_cable(self, host, delay_ms):
        """Connect the host's eth0 to a port of its name, through wirefilter, since not every kernel has netem."""
        hub, far_end = self._folder / f"{host.name}.hub", f"{host.name}-end"
        for tap in (host.name, far_end):
            _run(f"ip tuntap add {tap} mode tap")
        self._cleanup.callback(_run, f"ip link delete {host.name}")
        self._keep_running(f"vde_switch --hub --tap {far_end} --sock {hub}")
        while not (hub / "ctl").exists() or not _is_open(far_end):
            time.sleep(0.02)
        # Its clock counts whole milliseconds, so it can let a packet go up to one early.
        self._keep_running(f"wirefilter -v {hub}:tap://{host.name} -d {delay_ms + 1:g}")
        _run(f"ip link set {far_end} netns {host.pid} name eth0")

    def _keep_running(self, command):
        with (self._folder / "cables.log").open("a") as log:  # Both programs end when their input does.
            process = subprocess.Popen(command.split(), stdin=subprocess.PIPE, stdout=log, stderr=log)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)


def _is_open(tap):
    _run(f"ip link set {tap} up")
    return "NO-CARRIER" not in subprocess.check_output(["ip", "link", "show", tap], text=True)
