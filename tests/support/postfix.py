"""A real Postfix on loopback. It demands STARTTLS and a login, and relays to a `MailServer`."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import trustme

from oncebox_service.postgres import free_port

AS_ROOT = [] if os.geteuid() == 0 else ["sudo"]  # Postfix starts only as root.
MAIN = """
compatibility_level = 3.6
queue_directory = {folder}/queue
data_directory = {folder}/data
maillog_file = {folder}/log
maillog_file_prefixes = {folder}
myhostname = relay.example.com
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
mydestination =
mynetworks =
alias_maps =
relayhost = [127.0.0.1]:{onward}
smtp_dns_support_level = disabled
smtpd_peername_lookup = no
smtpd_tls_security_level = encrypt
smtpd_tls_chain_files = {folder}/server.pem
smtpd_sasl_auth_enable = yes
smtpd_sasl_local_domain = example.com
cyrus_sasl_config_path = {folder}/sasl
smtpd_helo_required = yes
smtpd_helo_restrictions = reject_non_fqdn_helo_hostname
smtpd_relay_restrictions = permit_sasl_authenticated, reject
smtpd_recipient_restrictions = check_recipient_access inline:{{ {{gone@example.com = 550 No such user}} }}
smtpd_recipient_limit = 2
"""
MASTER = """
127.0.0.1:{port} inet n - n - - smtpd
cleanup unix n - n - 0 cleanup
qmgr unix n - n 300 1 qmgr
tlsmgr unix - - n 1000? 1 tlsmgr
rewrite unix - - n - - trivial-rewrite
bounce unix - - n - 0 bounce
defer unix - - n - 0 bounce
trace unix - - n - 0 bounce
smtp unix - - n - - smtp
anvil unix - - n - 1 anvil
scache unix - - n - 1 scache
proxymap unix - - n - - proxymap
postlog unix-dgram n - n - 1 postlogd
"""
SASL = "pwcheck_method: auxprop\nauxprop_plugin: sasldb\nmech_list: PLAIN LOGIN\nsasldb_path: {folder}/users\n"


@contextmanager
def postfix(onward_port, password):
    """Yields its port, and the file of its authority. Its user is shop@example.com."""
    folder, port, authority = Path(tempfile.mkdtemp()), free_port(), trustme.CA()
    folder.chmod(0o755)
    for name in ("queue", "sasl"):
        (folder / name).mkdir()
    for name, text in {"main.cf": MAIN, "master.cf": MASTER, "sasl/smtpd.conf": SASL}.items():
        (folder / name).write_text(text.format(folder=folder, port=port, onward=onward_port))
        os.utime(folder / name, (0, 0))  # Postfix waits for a file that has only just changed.
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        folder / "server.pem"
    )
    add_user = ["saslpasswd2", "-p", "-c", "-f", folder / "users", "-u", "example.com", "shop"]
    subprocess.run(add_user, input=password, text=True, check=True)
    (folder / "users").chmod(0o644)
    command = [*AS_ROOT, "postfix", "-c", folder]
    try:
        assert subprocess.run([*command, "start"]).returncode == 0, (folder / "log").read_text()
        yield port, folder / "ca.pem"
    finally:
        subprocess.run([*command, "abort"])
        subprocess.run([*AS_ROOT, "rm", "-rf", folder])
