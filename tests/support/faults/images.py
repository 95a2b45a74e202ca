"""Images that are dropped, confused or misread."""

import base64
import io

from PIL import Image

from logprobe.openai_layer import create_app
from support.faults import edit, fault
from support.pictures import part
from support.relay import Answer
from support.toy_vision import toy_vision_backend


def vision_app():
    return create_app({"toy": toy_vision_backend()})


def _with_images(call, change):
    """Forwards the call with `change` applied to the list of its first message's images."""
    first, *rest = call.get("messages") or [{}]
    if not isinstance(parts := first.get("content"), list):
        return call.forward()
    images, texts = ([p for p in parts if p["type"] == kind] for kind in ("image_url", "text"))
    content = change(images) + texts if images else texts
    return call.forward(messages=[first | {"content": content}, *rest])


@fault("chat.images.seen", "chat.images.card")
def a_text_model_drops_images(call):
    return _with_images(call, lambda _: [])


@fault("chat.images.told-apart", app=vision_app)
def the_cache_knows_only_ids(call):
    return _with_images(call, lambda images: call.memory.setdefault(len(images), images))


@fault("likelihood.images.same-as-chat", path="/v1/likelihood", app=vision_app)
def candidates_see_a_stale_image(call):
    return _with_images(call, lambda images: call.memory.setdefault("first", images))


@fault("chat.images.several", app=vision_app)
def only_the_first_image_is_seen(call):
    return _with_images(call, lambda images: images[:1])


@fault("chat.images.bad-file", app=vision_app)
def the_decoder_raises(call):
    answer = call.forward()
    return Answer(500, answer.docs) if answer.status == 400 else answer


@edit("chat.images.prompt-logprobs", app=vision_app)
def placeholders_are_scored(call, answer):
    rows = answer.doc.get("prompt_logprobs") or []
    rows[1:] = [row or {"1": {"logprob": -9.0, "rank": 7, "decoded_token": ""}} for row in rows[1:]]


@fault("chat.images.transparency", app=vision_app)
def alpha_is_dropped(call):
    def opaque(image):
        data = base64.b64decode(image["image_url"]["url"].partition(",")[2])
        return part(Image.open(io.BytesIO(data)).convert("RGB"))

    return _with_images(call, lambda images: list(map(opaque, images)))
