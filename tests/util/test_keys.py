"""Keys as openssl and ssh-keygen write them, and the variable that names the trusted ones."""

import pickle
import subprocess

import pytest

from cinn_ray.errors import UsageError
from cinn_ray.util.keys import fingerprint, is_valid, read_signing_key, trusted_keys
from tests.helpers import require_program

COMMANDS = """
openssl genpkey -algorithm ed25519 -out pem
openssl pkey -in pem -pubout -out pem.pub
openssl pkey -in pem -aes256 -passout pass:secret -out locked-pem
openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out curve
openssl pkey -in curve -pubout -out curve.pub
ssh-keygen -q -t ed25519 -N '' -C 'a build host' -f ssh
ssh-keygen -q -t ed25519 -N secret -a 1 -f locked-ssh
ssh-keygen -q -t ecdsa -N '' -f ecdsa
ssh-keygen -l -f ssh.pub > fingerprint
head -c 60 pem > cut
: > empty
echo '# None yet.' > comments
(cat comments pem.pub; echo; cat ssh.pub) | sed 's/$/\\r/' > both
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    for program in ("openssl", "ssh-keygen"):
        require_program(program)
    folder = tmp_path_factory.mktemp("keys")
    subprocess.run(["sh", "-ec", COMMANDS], cwd=folder, check=True)
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("name", ["pem", "ssh"])
def test_a_key_signs_what_only_its_public_half_accepts(name, folder, monkeypatch):
    key = read_signing_key(name)
    for value in (f"{name}.pub", (folder / f"{name}.pub").read_text()):
        monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", value)
        assert trusted_keys() == {key.public}
    signature = key.sign(b"this").hex()
    assert is_valid(key.public, signature, b"this")
    assert not is_valid(key.public, signature, b"that")
    assert not is_valid(key.public, "not hex", b"this")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(key)


@pytest.mark.parametrize("value", ["pem.pub:ssh.pub", "both"])
def test_several_keys_are_trusted(value, monkeypatch):
    assert trusted_keys() is None
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", value)
    assert trusted_keys() == {read_signing_key(name).public for name in ("pem", "ssh")}


def test_a_fingerprint_is_that_of_ssh_keygen(folder):
    assert fingerprint(read_signing_key("ssh").public) == (folder / "fingerprint").read_text().split()[1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("locked-pem", "is encrypted.*openssl pkey"),
        ("locked-ssh", "is encrypted.*ssh-keygen -p"),
        ("curve", "not an Ed25519 key"),
        ("ecdsa", "not an Ed25519 key"),
        ("pem.pub", "is a public key"),
        ("ssh.pub", "is a public key"),
        ("cut", "is damaged"),
        ("empty", "is no private key"),
        ("absent", "Cannot read the signing key absent"),
        (".", "Cannot read"),
        ("", "give the path"),
    ],
)
def test_a_key_that_cannot_sign_is_refused_with_the_reason(name, message):
    with pytest.raises(UsageError, match=message):
        read_signing_key(name)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "set but empty"),
        (" : ", "set but empty"),
        ("absent", "Cannot read absent"),
        ("pem.pub:absent", "Cannot read absent"),
        ("empty", "holds no key"),
        ("comments", "holds no key"),
        ("fingerprint", "entry 1 is no public key"),
        ("curve.pub", "not an Ed25519 key"),
        ("ecdsa.pub", "not an Ed25519 key"),
        ("ssh", "holds a private key"),
    ],
)
def test_a_variable_that_names_no_usable_key_never_trusts_all(value, message, monkeypatch):
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", value)
    with pytest.raises(UsageError, match=message):
        trusted_keys()


def test_a_private_key_in_the_place_of_a_path_is_not_printed(folder, monkeypatch):
    text = (folder / "pem").read_text()
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", text)
    for call in (trusted_keys, lambda: read_signing_key(text)):
        with pytest.raises(UsageError) as raised:
            call()
        assert text.splitlines()[1] not in str(raised.value)
