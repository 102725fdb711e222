"""A real control plane, and a stand-in for the kubelet that runs containers as local processes."""

import base64
import json
import os
import secrets
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import trustme

from oncebox_service.postgres import free_port
from tests.support.processes import Process
from tests.support.scraping import probe
from tests.support.waiting import until

CONTROLLERS = "deployment,replicaset,statefulset,job,serviceaccount,garbagecollector"


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._config = folder / "kubeconfig"

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            self._start()
            cleanup.pop_all()
        return self

    def _start(self):
        store, peer, url = (f"://127.0.0.1:{free_port()}" for _ in range(3))
        token, authority = secrets.token_hex(), trustme.CA()
        pem, ca, tokens = (self.folder / name for name in ("server.pem", "ca.pem", "tokens"))
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(ca)
        tokens.write_text(f"{token},admin,1,system:masters\n")
        self._run(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=f"http{store}",
            advertise_client_urls=f"http{store}",
            listen_peer_urls=f"http{peer}",
            initial_advertise_peer_urls=f"http{peer}",
            initial_cluster=f"default=http{peer}",
        )
        server = self._run(
            "kube-apiserver",
            etcd_servers=f"http{store}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=url.rpartition(":")[2],
            tls_cert_file=pem,
            tls_private_key_file=pem,
            token_auth_file=tokens,
            service_account_key_file=pem,
            service_account_signing_key_file=pem,
            service_account_issuer=f"https{url}",
            service_cluster_ip_range="10.0.0.0/24",
        )
        cluster = {"server": f"https{url}", "certificate-authority": str(ca)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))
        self.api = self.enter_context(
            httpx.Client(
                base_url=f"https{url}",
                headers={"Authorization": f"Bearer {token}"},
                verify=ssl.create_default_context(cafile=ca),
                timeout=60,
            )
        )

        def is_ready():
            assert server.poll() is None, server.log
            with suppress(httpx.TransportError):
                return self.api.get("/readyz").is_success

        until(is_ready)
        self._run(
            "kube-controller-manager",
            kubeconfig=self._config,
            controllers=CONTROLLERS,
            leader_elect="false",
            secure_port=0,
        )

    def _run(self, program, **flags):
        command = [program, *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]
        process = Process(command, self.folder / f"{program}.log")
        self.callback(process.destroy)
        return process

    def create(self, path, name, **fields):
        metadata = {"name": name} | fields.pop("metadata", {})
        return self.api.post(path, json={"metadata": metadata, **fields})

    def list(self, path, **params):
        return self.api.get(path, params=params).raise_for_status().json()["items"]

    def helm(self, *arguments):
        home = {"HOME": str(self.folder), "KUBECONFIG": str(self._config)}
        return subprocess.run(
            ["helm", *map(str, arguments)], env=os.environ | home, capture_output=True, text=True
        )


class Kubelet:
    """Each pod gets a loopback address of its own, and each volume a folder."""

    def __init__(self, plane, namespace):
        self.plane = plane
        self.home = f"/api/v1/namespaces/{namespace}"
        self.pods = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.destroy()

    def running(self, component):
        return [p for p in self.pods.values() if p.component == component and p.is_running]

    @property
    def logs(self):
        return "\n".join(f"{pod.name}: {pod.log}" for pod in self.pods.values())

    def _watch(self):
        while not self._stopping.wait(0.2):
            listed = {pod["metadata"]["uid"]: pod for pod in self.plane.list(f"{self.home}/pods")}
            # A real pod keeps its name until it has ended, so a StatefulSet's next one has to wait.
            taken = {pod.name for pod in self.pods.values() if pod.is_running}
            for uid, manifest in listed.items():
                if uid not in self.pods and manifest["metadata"]["name"] not in taken:
                    pod = Pod(self, manifest, f"127.0.7.{len(self.pods) + 1}")
                    self.pods = self.pods | {uid: pod}  # The test's thread may be reading it.
            for uid, pod in self.pods.items():
                if uid in listed:
                    pod.step()
                else:
                    pod.ask_to_stop()

    def read(self, collection, name):
        """Raises if it does not exist yet, as a real pod would then fail to start."""
        data = (
            self.plane.api.get(f"{self.home}/{collection}/{name}").raise_for_status().json()["data"]
        )
        if collection == "secrets":
            return {key: base64.b64decode(value).decode() for key, value in data.items()}
        return data


class Pod:
    def __init__(self, kubelet, manifest, address):
        self.name, self.spec, self.address = manifest["metadata"]["name"], manifest["spec"], address
        self.component = manifest["metadata"]["labels"]["app.kubernetes.io/component"]
        self.process, self.log_parts, self.environment = None, [], {}
        self._kubelet = kubelet
        self._folder = kubelet.plane.folder / f"pod-{address}"
        self._waiting = [*self.spec.get("initContainers", []), *self.spec["containers"]]
        self._status, self._is_stopping = None, False

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return "".join(process.log for process in self.log_parts)

    def ask_to_stop(self):
        """A kubelet sends SIGTERM once, and then waits."""
        if self.is_running and not self._is_stopping:
            self._is_stopping = True
            self.process.terminate()

    def destroy(self):
        if self.process:
            self.process.destroy()

    def port(self, name):
        (container,) = self.spec["containers"]
        return next(port["containerPort"] for port in container["ports"] if port["name"] == name)

    def probe(self, which):
        request = self.spec["containers"][0][which]["httpGet"]
        return probe(self.port(request["port"]), request["path"], self.address)

    def step(self):
        if self._waiting and (self.process is None or self.process.poll() == 0):
            self._start(self._waiting.pop(0))
        phase = {None: "Running", 0: "Succeeded"}.get(self.process.poll(), "Failed")
        if phase == "Succeeded" and self._waiting:
            return
        is_ready = self._status == ("Running", True) or (
            "readinessProbe" in self.spec["containers"][0] and self.probe("readinessProbe") == 200
        )
        if self._status != (phase, is_ready):
            self._status = phase, is_ready
            ready = {"type": "Ready", "status": str(is_ready and phase == "Running")}
            self._kubelet.plane.api.patch(
                f"{self._kubelet.home}/pods/{self.name}/status",
                json={"status": {"phase": phase, "conditions": [ready]}},
                headers={"Content-Type": "application/merge-patch+json"},
            )

    def _start(self, container):
        read, places = self._kubelet.read, self._services()
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in container["volumeMounts"]:
            folder, volume = self._folder / mount["name"], volumes[mount["name"]]
            if claim := volume.get("persistentVolumeClaim"):
                folder = self._kubelet.plane.folder / claim["claimName"]
                places[mount["mountPath"]] = str(folder)
            folder.mkdir(parents=True, exist_ok=True)
            if "configMap" in volume:
                for name, text in read("configmaps", volume["configMap"]["name"]).items():
                    (folder / name).write_text(text)
                places[mount["mountPath"]] = str(folder)
        variables = {}
        for source in container.get("envFrom", []):
            variables |= read("secrets", source["secretRef"]["name"])
        for each in container["env"]:
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            variables[each["name"]] = (
                read("secrets", secret["name"])[secret["key"]] if secret else each["value"]
            )
        assert variables["ONCEBOX_HOST"] == "0.0.0.0"
        self.environment = variables
        command = [*container["command"], *container["args"]]
        for inside, outside in places.items():
            command = [word.replace(inside, outside) for word in command]
            variables = {name: value.replace(inside, outside) for name, value in variables.items()}
        own = {"PATH": str(Path(sys.executable).parent), "TMPDIR": str(self._folder / "tmp")}
        self.process = Process(
            command,
            self._folder / f"{container['name']}.log",
            env=variables | own | {"ONCEBOX_HOST": self.address},
            cwd=self._folder,
        )
        self.log_parts.append(self.process)

    def _services(self):
        """Where each Service's name and port lead."""
        return {
            f"{service['metadata']['name']}:{port['port']}": f"{pod.address}:{pod.port(port['targetPort'])}"
            for service in self._kubelet.plane.list(f"{self._kubelet.home}/services")
            for pod in self._kubelet.running(
                service["spec"]["selector"].get("app.kubernetes.io/component")
            )
            for port in service["spec"]["ports"]
        }
