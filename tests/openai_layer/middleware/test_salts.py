"""No cache serves one salt with the work of another."""

from support.wire import COMPLETIONS, Client


def test_only_the_same_salt_finds_a_prefix(toy):
    def cached(salt):
        reply = Client(toy).whole(COMPLETIONS, prompt=[5] * 20, max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in (None, "a", "b", "None")] == [0, 0, 0, 0]
    assert [cached(salt) for salt in (None, "a", "b")] == [20, 20, 20]
