import pytest

from uniloader import ConfigError
from uniloader.config import Registry


def component(name, module="mine"):
    return type(name, (), {"__module__": module})


def test_every_way_to_register_returns_the_object():
    registry, a, b = Registry("R"), component("A"), component("B")
    assert (registry.register(a), registry.register()(b), registry.register(name="C")(a)) == (a, b, a)
    assert dict(registry) == {"A": a, "B": b, "C": a}
    assert "A" in registry and "D" not in registry


def test_the_name_may_come_first():
    registry, a, b = Registry("R"), component("A"), component("B")
    assert (registry.register("x", a), registry.register("y")(b)) == (a, b)
    assert dict(registry) == {"x": a, "y": b}
    registry.remove("x")
    with pytest.raises(KeyError, match="no x of yours"):
        registry.remove("x")


@pytest.mark.parametrize("modules", [("mine", "uniloader.x"), ("uniloader.x", "mine")])
def test_a_user_shadows_a_built_in_but_not_another_user(modules, monkeypatch):
    monkeypatch.setattr("uniloader.config.registry.BUILT_IN", [])
    registry = Registry("R")
    for module in modules:
        registry.register(component("A", module), built_in=module != "mine")
    assert registry.get("A").__module__ == dict(registry)["A"].__module__ == "mine"
    with pytest.raises(ConfigError, match="twice in R, by mine and by yours"):
        registry.register(component("A", "yours"))


def test_an_unknown_name_is_also_a_key_error():
    registry = Registry("R")
    registry.register(component("Shuffle"))
    with pytest.raises(KeyError, match=r"^R has no Shufle. Did you mean Shuffle\?"):
        registry.get("Shufle")


def test_a_family_answers_for_its_prefix():
    registry = Registry("R")
    registry.register_family("upper", str.upper)
    assert registry.get("upper.abc") == "ABC"
