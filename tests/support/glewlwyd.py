"""A real OpenID Connect provider on loopback: Glewlwyd, as Debian packages it."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
from joserfc.jwk import ECKey

from oncebox_service.postgres import free_port
from tests.support.processes import Process
from tests.support.scraping import probe
from tests.support.waiting import PATIENCE_SECONDS, until

PACKAGE = Path("/usr/share/glewlwyd")
SCHEMA = Path("/usr/share/dbconfig-common/data/glewlwyd/install/sqlite3")
PASSWORD = "password"  # The schema gives its administrator this one, and we give it to everyone.
CONFIG = """
bind_address = "127.0.0.1"
port = {port}
external_url = "{url}"
api_prefix = "api"
login_url = "login.html"
cookie_secure = 0
log_mode = "console"
log_level = "INFO"
admin_scope = "g_admin"
profile_scope = "g_profile"
database = {{ type = "sqlite3"; path = "{folder}/database" }}
user_module_path = "/usr/lib/glewlwyd/user"
client_module_path = "/usr/lib/glewlwyd/client"
plugin_module_path = "/usr/lib/glewlwyd/plugin"
user_auth_scheme_module_path = "{folder}/none"
user_middleware_module_path = "{folder}/none"
static_files_path = "{folder}/pages/"
static_files_mime_types = (
    {{ extension = ".html"; mime_type = "text/html"; compress = 0 }},
    {{ extension = ".css"; mime_type = "text/css"; compress = 0 }},
    {{ extension = ".js"; mime_type = "text/javascript"; compress = 0 }},
    {{ extension = ".json"; mime_type = "application/json"; compress = 0 }}
)
"""
GROUPS = {"name": "groups", "user-property": "groups", "type": "string", "mandatory": True}
# The page draws its form anew as each of its requests ends, so this finds, fills and sends it at once.
FILL_AND_SEND = """(fields) => {
  const form = document.querySelector("#password")?.form;
  if (!form) return false;
  for (const [name, value] of Object.entries(fields)) {
    Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value").set.call(form[name], value);
    form[name].dispatchEvent(new Event("input", {bubbles: true}));
  }
  form.loginbut.click();
  return true;
}"""


def log_in(page, name):
    page.wait_for_function(FILL_AND_SEND, arg={"username": name, "password": PASSWORD})


class Glewlwyd:
    def __init__(self, box):
        assert shutil.which("glewlwyd"), "Install Glewlwyd."
        folder, port = box.folder / "glewlwyd", free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.settings = {
            "oidc_issuer": f"{self.url}/api/oidc",
            "oidc_client_id": "oncebox",
            "oidc_client_secret": "client-secret",
        }
        # In the package, the pages' config.json is a folder, with which they do not load.
        shutil.copytree(PACKAGE / "webapp", folder / "pages", ignore=lambda *_: ["config.json"])
        shutil.copy(PACKAGE / "templates/config.json", folder / "pages")
        (folder / "none").mkdir()
        with closing(sqlite3.connect(folder / "database")) as database:
            database.executescript(f"BEGIN; {SCHEMA.read_text()} COMMIT;")
        (folder / "config").write_text(CONFIG.format(folder=folder, port=port, url=self.url))
        process = Process(["glewlwyd", "--config-file", folder / "config"], folder / "log")
        box.callback(process.destroy)
        until(lambda: process.poll() is not None or probe(port, "/config") == 200)
        assert process.poll() is None, process.log

        self._http = box.enter_context(
            httpx.Client(base_url=f"{self.url}/api", timeout=PATIENCE_SECONDS)
        )
        self._call("POST", "/auth/", {"username": "admin", "password": PASSWORD})
        users = self._call("GET", "/mod/user/database").json()
        users["parameters"]["data-format"]["groups"] = dict.fromkeys(
            ("multiple", "read", "write"), True
        )
        self._replace("/mod/user/database", users)
        self._call("POST", "/mod/plugin/", self._plugin("first"))

    def _call(self, method, path, body=None):
        response = self._http.request(method, path, json=body)
        assert response.is_success, (path, response.text)
        return response

    def _replace(self, path, module):
        self._call("PUT", path, module)
        self._call("PUT", f"{path}/reset")

    def _plugin(self, key_id):
        key = ECKey.generate_key("P-256", {"kid": key_id, "alg": "ES256"})
        parameters = {
            "iss": self.settings["oidc_issuer"],
            "jwks-private": json.dumps({"keys": [key.as_dict(private=True)]}),
            "jwks-show": True,
            "auth-type-code-enabled": True,
            "pkce-allowed": True,
            "pkce-mandatory": True,
            "email-claim": "mandatory",
            "claims": [GROUPS],
        }
        return {"module": "oidc", "name": "oidc", "display_name": "OIDC", "parameters": parameters}

    def change_key(self, key_id):
        """Sign with a new key, and withdraw the old one."""
        self._replace("/mod/plugin/oidc", self._plugin(key_id))

    def add_console(self, url):
        client = {
            "client_id": self.settings["oidc_client_id"],
            "client_secret": self.settings["oidc_client_secret"],
            "name": "Oncebox",
            "confidential": True,
            "redirect_uri": [f"{url}/sign-in/callback"],
            "authorization_type": ["code"],
            "token_endpoint_auth_method": ["client_secret_basic"],
        }
        self._call("POST", "/client/", client)

    def add_person(self, name, *groups):
        """They have consented already, as staff would have to an application of their employer."""
        person = {"username": name, "password": PASSWORD}
        details = {"email": f"{name}@example.com", "scope": ["openid"], "groups": groups}
        self._call("POST", "/user/", person | details)
        with httpx.Client(base_url=self._http.base_url, timeout=PATIENCE_SECONDS) as http:
            http.post("/auth/", json=person).raise_for_status()
            http.put("/auth/grant/oncebox", json={"scope": "openid"}).raise_for_status()
