"""The configs that come with the package, which `uniloader://NAME.yaml` reaches from anywhere."""

from pathlib import Path

from uniloader.utils.errors import ConfigError, suggest

SCHEME = "uniloader://"


def recipes() -> dict[str, Path]:
    """Each recipe's file, by its name with the scheme."""
    package = Path(__file__).resolve().parents[1]
    # Building a wheel copies them into the package. A checkout has them at its root.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    return {SCHEME + file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*.yaml"))}


def recipe_file(name: str, named_at: str = "") -> str:
    known = recipes()
    if name not in known:
        hint = suggest(name.removeprefix(SCHEME), (other.removeprefix(SCHEME) for other in known))
        raise ConfigError(f"{named_at}there is no recipe {name}. {hint}")
    return str(known[name])
