"""A real Caddy on loopback, which serves HTTPS in front of consoles."""

import os

import trustme

from oncebox_service.postgres import free_port
from tests.support.api import Api
from tests.support.processes import Process

# Chromium finds these names on loopback by itself, and to Oncebox they are like any other host.
HOST, SIBLING = "tools.example.localhost", "wiki.example.localhost"
CONFIG = """
{{
    admin off
    auto_https off
    ocsp_stapling off
    skip_install_trust
    storage file_system {folder}/storage
    servers {{
        protocols h1 h2
    }}
}}
https://:{port} {{
    bind 127.0.0.1
    tls {folder}/server.pem {folder}/server.pem
    route {{
        {routes}
        header Content-Type text/html
        respond "Another application" 418
    }}
}}
"""
ROUTE = """
        @console{port} {{
            host {host}
            path {root}/* {bare}
        }}
        handle @console{port} {{
            {strip}
            reverse_proxy 127.0.0.1:{port}
        }}
"""


def behind_caddy(box, *roots, strips=False, **settings):
    """Serve a console under each path, and return their addresses. All else is answered with 418."""
    port, urls, routes = free_port(), [], ""
    (folder := box.folder / f"caddy-{port}").mkdir()
    for root in roots:
        urls.append(f"https://{HOST}:{port}{root}")
        inner = Api(box, public_url=urls[-1], **settings).url.rpartition(":")[2]
        strip = f"uri strip_prefix {root}" if strips else ""
        routes += ROUTE.format(host=HOST, root=root, bare=root, port=inner, strip=strip)
    certificate = trustme.CA().issue_cert(HOST, SIBLING)
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "Caddyfile").write_text(CONFIG.format(folder=folder, port=port, routes=routes))
    homes = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(folder))
    caddy = Process(["caddy", "run"], folder / "log", cwd=folder, env=os.environ | homes)
    box.callback(caddy.destroy)
    caddy.await_log("serving initial configuration")
    return urls
