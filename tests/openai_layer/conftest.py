import asyncio

import pytest

from support.toy import toy_backend
from support.wire import Client


@pytest.fixture(scope="module")
def toy():
    backend = toy_backend()
    yield backend
    asyncio.run(backend.aclose())


@pytest.fixture(scope="module")
def client(toy):
    with Client(toy, max_logprobs=-1) as client:
        yield client
