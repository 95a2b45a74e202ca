from logprobe.openai_layer import Settings, create_app
from support.toy import toy_backend
from support.wire import listening


def test_the_page_asks_for_the_key_and_keeps_it_out_of_what_is_copied(visit):
    with listening(create_app({"toy": toy_backend()}, Settings(api_keys=("sesame",)))) as port:
        page = visit(f"http://127.0.0.1:{port}", ready="#key:focus")
        for wrong, said in (("barley", "not one of"), ("sésame", "ASCII")):
            page.fill("#key", wrong)
            page.press("#key", "Enter")
            page.wait_for_selector(f"#problem:has-text('{said}')")
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        page.click("#run")
        page.wait_for_selector("#tokens > *")
        assert page.is_hidden("#key-form") and page.is_hidden("#problem")
        command = page.text_content("#surprise pre")
        assert "$LOGPROBE_API_KEY" in command and "sesame" not in command
