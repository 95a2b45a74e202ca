from contextlib import ExitStack

import pytest

from logprobe.adapters import load_backend
from support.upstream_model import save_tokenizer
from support.upstreams import URL
from support.wire import Client


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def behind(tokenizer_folder):
    """Starts a fake and a proxy for it. Gives a client of the proxy, and the fake."""
    with ExitStack() as stack:

        def start(kind, options=None, **flags):
            fake = stack.enter_context(kind(tokenizer_folder, **flags).running())
            backend = load_backend(URL, **fake.options | (options or {}))
            client = stack.enter_context(Client(backend))
            stack.callback(client.portal.call, backend.aclose)
            fake.seen.clear()
            return client, fake

        yield start
