import httpx
from prometheus_client.parser import text_string_to_metric_families


def samples(port):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=60).raise_for_status().text
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def metric(port, name, **labels):
    """The sum over the series that have these labels."""
    found = [s for s in samples(port) if s.name == name and labels.items() <= s.labels.items()]
    return sum(sample.value for sample in found)


def probe(port, path, host="127.0.0.1"):
    try:
        return httpx.get(f"http://{host}:{port}{path}", timeout=60, verify=False).status_code
    except httpx.TransportError:
        return None
