import httpx
import pytest


class Shop:
    """An existing class, whose methods write to a real HTTP provider and to its own memory."""

    def __init__(self, provider):
        self.provider, self.memory = provider, []
        self._http = httpx.Client(base_url=provider.url, verify=False)

    def post(self, **body):
        response = self._http.post("/", json=body)
        if response.status_code == 422:
            raise ValueError(response.json()["error"])
        self.memory.append(body)
        return response.raise_for_status().json()

    def refund(self, order_id: str, cents: int, reason: str = ""):
        return self.post(order_id=order_id, cents=cents)

    def open_issue(self, title: str):
        return self.post(title=title)

    @property
    def paid(self):
        return [each.json.get("cents") for each in self.provider.effects]


@pytest.fixture
def store(provider):
    return Shop(provider)


@pytest.fixture
def deliver(box):
    """Runs one delivery of an event, whose agent makes these calls. It returns the answers."""

    def run(key, *calls, outbox=box.outbox, **options):
        answers = []
        with outbox.tools(key, **options):
            for tool, *arguments in calls:
                try:
                    answers.append(tool(*arguments))
                except ValueError as error:
                    if type(error) is not ValueError:
                        raise
                    answers.append(error)
        return answers

    return run
