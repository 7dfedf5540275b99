"""Reads and checks TLS files. Triton would report any fault in them as a port that is in use."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from conan_engine.errors import InputError


def read_identity(certificate: Path, key: Path) -> tuple[str, str, str]:
    """Checks a server's certificate chain and key, and returns them as PEM, with a host name that they cover."""
    chain = _read_certificates(certificate)
    try:
        private = serialization.load_pem_private_key(key.read_bytes(), None)
    except (TypeError, ValueError, UnsupportedAlgorithm):
        raise InputError(f"{key} must hold a PEM private key without a passphrase") from None
    leaf = chain[0]
    if private.public_key() != leaf.public_key():
        raise InputError(f"{key} isn't the key of the first certificate in {certificate}")
    since, until = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    if not since <= datetime.now(UTC) <= until:
        raise InputError(f"{certificate} is valid only from {since:%F %R} to {until:%F %R} UTC")
    names = [
        str(name.value).replace("*", "any")
        for extension in leaf.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    if not names:
        raise InputError(f"{certificate} names no host: it needs a subjectAltName")
    return _certificate_text(chain), _key_text(private), names[0]


def read_authorities(path: Path) -> str:
    return _certificate_text(_read_certificates(path))


def new_identity() -> tuple[str, str]:
    """Returns a new self-signed client certificate that can sign no other, and its key, as PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "conan-engine probe")])
    dates = now - timedelta(days=1), now + timedelta(days=36_500)
    draft = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *dates)
    certificate = draft.add_extension(x509.BasicConstraints(False, None), critical=True).sign(key, hashes.SHA256())
    return _certificate_text([certificate]), _key_text(key)


def _read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} holds no PEM certificate") from None


def _certificate_text(certificates: list[x509.Certificate]) -> str:
    return "".join(one.public_bytes(serialization.Encoding.PEM).decode() for one in certificates)


def _key_text(key: PrivateKeyTypes) -> str:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*form).decode()
