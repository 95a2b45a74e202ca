from logprobe.adapters import registry
from support.wire import Scripted


def test_a_type_that_cannot_be_found_leaves_the_other_options_checked(monkeypatch):
    seen = {}

    def load(model: "str", *, fast: "bool" = True, order: "int" = 1) -> "OnlyForMypy":  # noqa: F821
        seen.update(fast=fast, order=order)
        return Scripted()

    plugin = registry.Installed("a", "b", registry.Plugin(load=load, summary=""))
    monkeypatch.setattr(registry, "_named", lambda name: plugin)
    registry.load_backend("model", backend="a", fast="false", order="6")
    assert seen == {"fast": False, "order": 6}
