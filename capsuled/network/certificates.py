"""Making certificates and Java's trust store. It is imported on first use, since most daemons never need it."""

import contextlib
import datetime
import ipaddress
import warnings

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFE = datetime.timedelta(days=365 * 30)
# For a capsule whose programs fake an earlier time.
BACKDATED = datetime.timedelta(days=2)
USAGES = """
    digital_signature content_commitment key_encipherment data_encipherment key_agreement key_cert_sign crl_sign
    encipher_only decipher_only
""".split()


def _draft(name: str, key: ec.EllipticCurvePrivateKey, *, is_authority: bool) -> x509.CertificateBuilder:
    """Begin a certificate, with the extensions that strict verifiers ask for."""
    now = datetime.datetime.now(datetime.UTC)
    usage = "key_cert_sign" if is_authority else "digital_signature"
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATED)
        .not_valid_after(now + LIFE)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(x509.KeyUsage(**{each: each == usage for each in USAGES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text[:64])])


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> str:
    encoding = serialization.Encoding.PEM
    private = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (private + certificate.public_bytes(encoding)).decode()


def make_authority() -> str:
    """Return the key and the certificate of a new authority, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = "capsuled gateway"
    return _pem(key, _draft(name, key, is_authority=True).issuer_name(_name(name)).sign(key, hashes.SHA256()))


def make_identity(authority: str, host: str) -> str:
    """Return a key and a certificate for a host, signed by an authority, in PEM."""
    signer = serialization.load_pem_private_key(authority.encode(), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    try:
        subject: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        subject = x509.DNSName(host)
    key = ec.generate_private_key(ec.SECP256R1())
    draft = (
        _draft(host, key, is_authority=False)
        .issuer_name(x509.load_pem_x509_certificate(authority.encode()).subject)
        .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    return _pem(key, draft.sign(signer, hashes.SHA256()))


def make_java_store(certificates: list[str]) -> bytes:
    """Return a PKCS #12 trust store of these certificates. Old roots that break today's rules are left out."""
    entries = []
    with warnings.catch_warnings(action="ignore"):
        for number, text in enumerate(certificates):
            with contextlib.suppress(ValueError):
                entries.append(pkcs12.PKCS12Certificate(x509.load_pem_x509_certificate(text.encode()), b"%d" % number))
    return pkcs12.serialize_java_truststore(entries, serialization.NoEncryption())
