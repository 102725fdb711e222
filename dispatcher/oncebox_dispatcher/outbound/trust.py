"""The authorities that every sender and source trusts."""

import os
import re
import ssl
from pathlib import Path

import certifi

from oncebox_dispatcher.outcomes import Hold

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def authorities(ca_file: str | None) -> list[str]:
    """Mozilla's, the system's, those that SSL_CERT_FILE and SSL_CERT_DIR name, and `tls.ca`.

    OpenSSL and rustls would each let the variables replace the rest, and read different stores.
    So the certificates are gathered here, in PEM, and handed to both.
    """
    system = ssl.get_default_verify_paths()
    files = [Path(certifi.where()), Path(system.openssl_cafile)]
    for folder in filter(None, [system.openssl_capath, *os.getenv("SSL_CERT_DIR", "").split(":")]):
        files += Path(folder).glob("*")
    found = [pem for file in dict.fromkeys(map(Path.resolve, files)) for pem in _read(file)]
    for setting, path in (("SSL_CERT_FILE", os.getenv("SSL_CERT_FILE")), ("tls.ca", ca_file)):
        if path and not (named := _read(Path(path))):
            raise Hold(f"{setting} does not name a readable PEM file with a certificate. Mend it.")
        found += named if path else []
    return list(dict.fromkeys(found))


def _read(file: Path) -> list[str]:
    try:
        return _CERTIFICATE.findall(file.read_text(encoding="ascii", errors="ignore"))
    except OSError:
        return []
