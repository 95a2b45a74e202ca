from logprobe import adapters, openai_layer
from logprobe.conformance.testing import rule_tests

app = openai_layer.create_app({"ngram": adapters.load_backend(__file__, backend="ngram")})
test_conformance = rule_tests(app, profile="logprobe")
