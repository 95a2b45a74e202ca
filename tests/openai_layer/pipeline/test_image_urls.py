"""What reaches a backend for each kind of URL. Every host is a mock: no socket is opened."""

import asyncio
import base64
import gzip

import httpx
import pytest
import respx

from logprobe.contract import Image
from logprobe.openai_layer import Settings
from logprobe.openai_layer.pipeline import image_urls
from support.pictures import part, user
from support.wire import CHAT, Client, Scripted

FILE = bytes(range(250, 256)) * 4 + b"!"
ENCODED = base64.b64encode(FILE).decode()
URL = "messages[0].content[0].image_url.url"
INVALID, NOT_ALLOWED = "invalid_image_url", "image_host_not_allowed"


@pytest.fixture(autouse=True)
def web():
    with respx.mock(assert_all_called=False) as router:
        yield router


@pytest.fixture
def backend():
    return Scripted(images=True)


@pytest.fixture
def client(backend):
    return Client(backend, allow_image_hosts=("Pictures.test", "cdn.test:8443"), max_image_mb=1)


def sent(client, backend, *items):
    client.whole(CHAT, messages=[user(*items)])
    return backend.runs[-1][0].prompt.messages[0].parts


def test_parts_keep_their_order(client, backend):
    parts = sent(client, backend, "a", "b", part(FILE, detail="low"), part(b"2"), "c")
    assert parts == ("a\nb", Image(FILE, "low"), Image(b"2"), "c")


@pytest.mark.parametrize(
    "url",
    [
        f"DATA:application/octet-stream;BASE64,{ENCODED}",
        f"data:;base64,{ENCODED.rstrip('=')}",
        f"data:image/png;base64,{ENCODED[:8]}\r\n{ENCODED[8:]}\n",
        f"data:image/png;base64,{ENCODED.replace('=', '%3D')}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
    ],
)
def test_spellings_of_a_data_url(client, backend, url):
    assert sent(client, backend, part(url)) == (Image(FILE),)


def test_listed_hosts_are_fetched_once_through_redirects(client, backend, web):
    web.get("http://pictures.test:81/a").respond(302, headers={"Location": "/b"})
    web.get("http://pictures.test:81/b").respond(
        307, headers={"Location": "https://cdn.test:8443/c"}
    )
    web.get("https://cdn.test:8443/c").respond(content=FILE)
    assert sent(client, backend, *[part("http://pictures.test:81/a")] * 2) == (Image(FILE),) * 2
    assert web.calls.call_count == 3


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("http://other.test/a", NOT_ALLOWED),
        ("https://cdn.test/a", NOT_ALLOWED),
        ("http://sub.pictures.test/a", NOT_ALLOWED),
        ("http://pictures.test.other.test/a", NOT_ALLOWED),
        ("http://pictures.test@other.test/a", NOT_ALLOWED),
        ("ftp://pictures.test/a", INVALID),
        ("file:///no/such/picture.png", INVALID),
        ("picture.png", INVALID),
        ("", INVALID),
        ("http://pictures.test:port/a", INVALID),
        ("http://pictures.test:99999/a", INVALID),
        ("data:image/png,abc", INVALID),
        ("data:image/png;base64,é*", INVALID),
    ],
)
def test_urls_that_are_never_requested(client, web, url, code):
    assert client.refusal(CHAT, messages=[user(part(url))]) == (400, URL, code)
    assert not web.calls


def test_nothing_is_fetched_by_default_or_for_a_text_model(backend, web):
    messages = [user(part("http://pictures.test/a"))]
    assert Client(backend).refusal(CHAT, messages=messages) == (400, URL, NOT_ALLOWED)
    text_model = Client(Scripted(), allow_image_hosts=("pictures.test",))
    for route, more in ((CHAT, {}), ("/tokenize", {}), ("/v1/likelihood", {"candidates": ["a"]})):
        refusal = text_model.refusal(route, messages=messages, **more)
        assert refusal == (400, "messages[0].content[0].type", "unsupported_value")
    assert not web.calls


async def slowly(_):
    await asyncio.sleep(5)


def redirect(to):
    return lambda _: httpx.Response(302, headers={"Location": to})


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (redirect("http://other.test/a"), NOT_ALLOWED),
        (redirect("file:///no/such/picture.png"), INVALID),
        (redirect("/a"), INVALID),
        (lambda _: httpx.Response(404, content=FILE), INVALID),
        (lambda _: httpx.Response(200, content=b"x" * (2**20 + 1)), "image_too_large"),
        (
            lambda _: httpx.Response(
                200, content=gzip.compress(FILE), headers={"Content-Encoding": "gzip"}
            ),
            INVALID,
        ),
        (httpx.ConnectError, INVALID),
        (slowly, INVALID),
    ],
)
def test_a_listed_host_that_does_not_deliver(client, web, monkeypatch, answer, code):
    monkeypatch.setattr(image_urls, "_FETCH_SECONDS", 0.2 if answer is slowly else 20)
    web.get("http://pictures.test/a").mock(side_effect=answer)
    assert client.refusal(CHAT, messages=[user(part("http://pictures.test/a"))]) == (400, URL, code)
    assert {call.request.url.host for call in web.calls} <= {"pictures.test"}


def test_limits(client, backend):
    most = b"x" * 2**20
    assert sent(client, backend, most) == (Image(most),)
    assert client.refusal(CHAT, messages=[user(most + b"x")]) == (400, URL, "image_too_large")
    assert client.refusal(CHAT, messages=[user(*[b"x"] * 65)]) == (
        400,
        "messages",
        "too_many_images",
    )


@pytest.mark.parametrize(
    "entry", ["", "https://pictures.test", "*.test", "a.test,b.test", "a.test:x"]
)
def test_a_host_that_could_never_match_is_an_error(entry):
    with pytest.raises(ValueError, match="host:port"):
        Settings(allow_image_hosts=(entry,))
