from support.schemas import json_schema
from support.speakers import speaking
from support.wire import CHAT, HELLO


def test_a_schema_that_is_too_wide_is_refused_in_words_that_its_author_can_act_on():
    properties = {f"p{n}": {"type": "string"} for n in range(1000)}
    body = {"response_format": json_schema({"type": "object", "properties": properties})}
    with speaking("hermes") as client:
        reply = client.post(CHAT, json=body | {"messages": HELLO, "max_tokens": 9, "seed": 0})
    assert reply.status_code == 400
    assert "fewer optional properties" in reply.json()["error"]["message"]
